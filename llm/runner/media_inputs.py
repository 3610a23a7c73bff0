"""What the images of a batch's sequences change about its tokens."""

import numpy as np

from llm.media import TEXT_ALONE, Embeddings, MediaInputs, Positions, SlotMedia
from llm.step import Chunk


def media_inputs(slots: dict[int, SlotMedia], chunks: list[Chunk]) -> MediaInputs:
    """`slots` has the media of the slots that have any."""
    if not slots:
        return TEXT_ALONE
    held, first = [], 0
    for chunk in chunks:
        if slot := slots.get(chunk.slot):
            held.append((slot, chunk, slice(first, first + chunk.length)))
        first += chunk.length
    embeddings: list[Embeddings] = []
    embedding_rows = rope_positions = last_visible = None
    for slot, chunk, rows in held:
        start, end = chunk.start, chunk.start + chunk.length
        if slot.prompt.rope_positions is not None:
            if rope_positions is None:
                rope_positions = _positions(chunks)[:, None].repeat(3, axis=1)
            _write_rope_positions(rope_positions[rows], slot.prompt.rope_positions, start)
        for span in slot.spans_within(start, end):
            low, high = np.searchsorted(span.positions, [start, end])
            in_chunk, before = span.positions[low:high] - start, sum(map(len, embeddings))
            if embedding_rows is None:
                embedding_rows = np.full(first, -1, np.int32)
            embedding_rows[rows][in_chunk] = before + np.arange(high - low)
            embeddings.append(slot.embeddings[span][low:high])
            if slot.prompt.format.bidirectional_tokens:
                last_visible = _positions(chunks) if last_visible is None else last_visible
                last_visible[rows][in_chunk] = span.end - 1
    return MediaInputs(
        embeddings=np.concatenate(embeddings) if embeddings else None,
        embedding_rows=embedding_rows,
        rope_positions=rope_positions,
        last_visible=last_visible,
    )


def _positions(chunks: list[Chunk]) -> Positions:
    ranges = [range(chunk.start, chunk.start + chunk.length) for chunk in chunks]
    return np.array([position for each in ranges for position in each], np.int32)


def _write_rope_positions(rows: Positions, of_prompt: Positions, start: int) -> None:
    """`rows` holds the plain positions. A reply's count on from the largest of its prompt's end."""
    known = of_prompt[start : start + len(rows)]
    rows += int(of_prompt[-1].max()) + 1 - len(of_prompt)
    rows[: len(known)] = known
