"""Has the tower encode images on a thread of its own, and keeps the latest embeddings."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from llm.engine.core import EngineCore
from llm.engine.sequence import Sequence
from llm.lru import LruCache
from llm.media import Embeddings, SlotMedia, Span, Tile

# A new question about an image resumes before the image's end, so it needs the embeddings again.
_CACHE_BYTES = 128 << 20

# Takes an image's tiles. It raises `CancelledError` once its second argument returns False.
Encode = Callable[[list[Tile], Callable[[], bool]], Embeddings]


class EncodedImage(NamedTuple):
    sequence: Sequence
    media: SlotMedia  # By now the sequence may hold another request.
    span: Span
    result: Embeddings | Exception


class ImageEncoder:
    """Its methods are for the engine's thread.

    A sequence asks for its images one after another, so the waiting sequences take turns.
    """

    def __init__(self, core: EngineCore, encode: Encode) -> None:
        self.encoded_images = 0
        self._core = core
        self._encode = encode
        self._thread = ThreadPoolExecutor(1, "tower")
        self._cache = LruCache[Embeddings](_CACHE_BYTES)

    def take_wanted(self, report: Callable[[EncodedImage], None]) -> None:
        """Starts on the images for which sequences have paused. Any thread may call `report`."""
        wanted, self._core.scheduler.wanted_images = self._core.scheduler.wanted_images, []
        for sequence, span in wanted:
            if not (media := sequence.media):
                continue
            if (cached := self._cache.get(span.digest)) is None:
                self._thread.submit(self._run, sequence, media, span, report)
            else:
                report(EncodedImage(sequence, media, span, cached))

    def deliver(self, encoded: EncodedImage) -> None:
        """Lets the sequence go on, or fails it."""

        def accept() -> None:
            if isinstance(encoded.result, Exception):
                raise encoded.result
            encoded.media.embeddings[encoded.span] = encoded.result
            encoded.sequence.paused = False

        if encoded.sequence.media is encoded.media:
            self._core.attempt(self._core.members[encoded.sequence.slot].context, accept)

    def stop(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(
        self,
        sequence: Sequence,
        media: SlotMedia,
        span: Span,
        report: Callable[[EncodedImage], None],
    ) -> None:
        def is_wanted() -> bool:
            return sequence.media is media and not self._core.slots.abandoned[sequence.slot]

        ended = partial(EncodedImage, sequence, media, span)
        try:
            if is_wanted():
                report(ended(self._embeddings(span, is_wanted)))
        except CancelledError:
            pass  # Its client has left.
        except Exception as error:
            report(ended(error))

    def _embeddings(self, span: Span, is_wanted: Callable[[], bool]) -> Embeddings:
        # Another sequence may have had the same image encoded while this one waited.
        if (embeddings := self._cache.get(span.digest)) is None:
            embeddings = self._encode(span.tiles(), is_wanted)
            if len(embeddings) != len(span.positions):  # The kernels would read past their end.
                raise ValueError(f"{len(embeddings)} embeddings for {len(span.positions)} tokens")
            self._cache.put(span.digest, embeddings, embeddings.nbytes)
            self.encoded_images += 1
        return embeddings
