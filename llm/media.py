"""A prompt's images as plain data: their tiles, their spans of tokens, and their embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tile = NDArray[np.uint8]  # [channel, row, column]. The tower reads each tile on its own.
Positions = NDArray[np.int32]
Embeddings = NDArray[np.float32]  # A row for each of an image's tokens.

TIME, ROW, COLUMN = range(3)  # The axes of multimodal RoPE.


class Tiling(NamedTuple):
    """One image, as a model's processor has resized and cut it."""

    tiles: list[Tile]
    text: str  # Replaces the placeholder that the template writes. It holds the image's tokens.
    columns: int = 0  # With multimodal RoPE, its tokens form a grid of this width.


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How one model wants images in its prompts."""

    placeholder: str  # What its chat template writes for an image.
    token: str  # Each of these in a `Tiling`'s text stands for one embedding.
    token_id: int
    tile: Callable[[Any, bool], Tiling]  # Takes Pillow's image, and whether low detail will do.
    # If an image's tokens attend to each other in both directions, the most that one has.
    bidirectional_tokens: int = 0
    filler_id: int | None = None  # What the decoder's other tables see in place of that token.


@dataclass(frozen=True, eq=False, kw_only=True)
class Span:
    """One image of a prompt."""

    digest: bytes  # Of all that decides its embeddings, and of its cache scope.
    positions: Positions  # Of the tokens that its embeddings replace. Markup may lie between.
    tiles: Callable[[], list[Tile]]  # It may be slow: tiles are too large for a prompt to hold.

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Media:
    """What a prompt with images has beside its tokens."""

    spans: tuple[Span, ...]
    # With multimodal RoPE, the time, row and column of each of the prompt's tokens.
    rope_positions: Positions | None = None
    format: ImageFormat


class MediaInputs(NamedTuple):
    """What images change about a batch's tokens. Each is None where it is as in a text."""

    embeddings: Embeddings | None = None  # A row for each of the batch's image tokens.
    embedding_rows: Positions | None = None  # For each token, its row of those, or -1.
    rope_positions: Positions | None = None  # For each token, its time, row and column.
    # For each token, the last position that it sees in a layer that sees whole images.
    last_visible: Positions | None = None


TEXT_ALONE = MediaInputs()


@dataclass(eq=False)
class SlotMedia:
    """A running prompt's media, with the embeddings that the tower has made for it so far."""

    prompt: Media
    embeddings: dict[Span, Embeddings] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.embeddings.values())

    def spans_within(self, start: int, end: int) -> list[Span]:
        spans = self.prompt.spans
        if start >= spans[-1].end:  # As on every step of the reply.
            return []
        return [span for span in spans if span.start < end and start < span.end]

    def advance(self, start: int, end: int) -> Span | None:
        """Forgets the images before `start`. Returns the first up to `end` that is not encoded."""
        self.embeddings = {span: x for span, x in self.embeddings.items() if span.end > start}
        return next((x for x in self.spans_within(start, end) if x not in self.embeddings), None)

    def digests_from(self, start: int, end: int) -> bytes:
        """Names the images that begin among these positions, for the prefix hashes."""
        begun = (span for span in self.spans_within(start, end) if span.start >= start)
        return b"".join(span.digest + span.start.to_bytes(4) for span in begun)

    def chunk_end(self, start: int, end: int) -> int:
        """Moves a chunk's end out of an image whose tokens must be computed together."""
        cut = self.spans_within(end, end) if self.prompt.format.bidirectional_tokens else []
        if not cut:
            return end
        return cut[0].start if cut[0].start > start else cut[0].end
