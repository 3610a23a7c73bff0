"""Has the tower encode images on a thread of its own, and keeps the latest embeddings."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

from llm.engine.core import EngineCore
from llm.engine.sequence import Sequence
from llm.fairness import FairOrder
from llm.lru import LruCache
from llm.media import Embeddings, SlotMedia, Span, Tile

# A new question about an image resumes before the image's end, so it needs the embeddings again.
_CACHE_BYTES = 128 << 20
# Of the embeddings that prompts hold for their next chunks, without those of the oldest prompt.
_HELD_BYTES = 512 << 20

# Takes an image's tiles. It raises `CancelledError` once its second argument returns False.
Encode = Callable[[list[Tile], Callable[[], bool]], Embeddings]


class _Wanted(NamedTuple):
    sequence: Sequence
    media: SlotMedia  # By now the sequence may hold another request.
    span: Span

    @property
    def is_current(self) -> bool:
        return self.sequence.media is self.media


class EncodedImage(NamedTuple):
    wanted: _Wanted
    result: Embeddings | Exception


class ImageEncoder:
    """Its methods are for the engine's thread. The tower gets one image at a time, fairly."""

    def __init__(self, core: EngineCore, encode: Encode) -> None:
        self.encoded_images = 0
        self._core = core
        self._encode = encode
        self._thread = ThreadPoolExecutor(1, "tower")
        self._cache = LruCache[Embeddings](_CACHE_BYTES)
        self._order = FairOrder()
        self._waiting: dict[Sequence, _Wanted] = {}
        self._running: _Wanted | None = None

    @property
    def is_encoding(self) -> bool:
        return self._running is not None

    def take_wanted(self, report: Callable[[EncodedImage], None]) -> None:
        """Starts on the images for which sequences have paused. Any thread may call `report`."""
        asked, self._core.scheduler.wanted_images = self._core.scheduler.wanted_images, []
        for sequence, span in asked:
            if media := sequence.media:
                self._waiting[sequence] = _Wanted(sequence, media, span)
        self._waiting = {each: x for each, x in self._waiting.items() if x.is_current}
        uncached = []
        for sequence in self._within_budget():
            if (cached := self._cache.get(self._waiting[sequence].span.digest)) is None:
                uncached.append(sequence)
            else:
                report(EncodedImage(self._waiting.pop(sequence), cached))
        if uncached and not self._running:
            choice = self._order.choose(uncached)
            self._running = wanted = self._waiting.pop(choice.claim)
            self._order.charge(choice, len(wanted.span.positions))
            self._thread.submit(self._run, wanted, report)

    def deliver(self, encoded: EncodedImage) -> None:
        """Lets the sequence go on, or fails it."""
        wanted, result = encoded

        def accept() -> None:
            if isinstance(result, Exception):
                raise result
            wanted.media.embeddings[wanted.span] = result
            wanted.sequence.paused = False

        if wanted is self._running:
            self._running = None
        if wanted.is_current and not isinstance(result, CancelledError):
            self._core.attempt(self._core.members[wanted.sequence.slot].context, accept)

    def stop(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _within_budget(self) -> list[Sequence]:
        """The sequences that may hold more. The oldest may, and any whose pages it could need."""
        if not self._waiting:
            return []
        sequences = (member.context.sequence for member in self._core.members.values())
        held = {x: x.media.nbytes for x in sequences if x.media and not x.is_decoding}
        oldest = min(held, key=lambda each: each.arrival)
        has_room = sum(held.values()) - held[oldest] < _HELD_BYTES
        return [each for each in self._waiting if has_room or each is oldest or each.computed]

    def _run(self, wanted: _Wanted, report: Callable[[EncodedImage], None]) -> None:
        """It always reports, since only then does the next image start."""
        try:
            report(EncodedImage(wanted, self._embeddings(wanted)))
        except Exception as error:
            report(EncodedImage(wanted, error))

    def _embeddings(self, wanted: _Wanted) -> Embeddings:
        def is_wanted() -> bool:
            return wanted.is_current and not self._core.slots.abandoned[wanted.sequence.slot]

        span = wanted.span
        embeddings = self._encode(span.tiles(), is_wanted)
        if len(embeddings) != len(span.positions):  # The kernels would read past their end.
            raise ValueError(f"{len(embeddings)} embeddings for {len(span.positions)} tokens")
        self._cache.put(span.digest, embeddings, embeddings.nbytes)
        self.encoded_images += 1
        return embeddings
