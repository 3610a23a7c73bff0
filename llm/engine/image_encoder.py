"""Has the tower encode images on a thread of its own, and keeps the latest embeddings."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from llm.lru import LruCache
from llm.media import Embeddings, Span, Tile

# A new question about an image resumes before the image's end, so it needs the embeddings again.
_CACHE_BYTES = 128 << 20

# Takes an image's tiles. It raises `CancelledError` once its second argument returns False.
Encode = Callable[[list[Tile], Callable[[], bool]], Embeddings]


class ImageEncoder:
    """A sequence submits its images one after another, so waiting sequences take turns."""

    def __init__(self, encode: Encode) -> None:
        self.encoded_images = 0
        self._encode = encode
        self._thread = ThreadPoolExecutor(1, "tower")
        self._cache = LruCache[Embeddings](_CACHE_BYTES)

    def submit(self, span: Span, is_wanted: Callable[[], bool]) -> Future[Embeddings]:
        if (cached := self._cache.get(span.digest)) is None:
            return self._thread.submit(self._embeddings, span, is_wanted)
        done: Future[Embeddings] = Future()
        done.set_result(cached)
        return done

    def stop(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _embeddings(self, span: Span, is_wanted: Callable[[], bool]) -> Embeddings:
        # Another sequence may have had the same image encoded while this one waited.
        if (embeddings := self._cache.get(span.digest)) is None:
            embeddings = self._encode(span.tiles(), is_wanted)
            self._cache.put(span.digest, embeddings, embeddings.nbytes)
            self.encoded_images += 1
        return embeddings
