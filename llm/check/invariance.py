"""Whether a text's logits depend on how its steps are cut, or on what shares them."""

import numpy as np

from llm.check.subject import ROWS, Subject
from llm.step import Chunk, Tokens

# They end past the first span of keys that attention takes at once.
_CHUNK_LENGTHS = (37, 1, 1, 12, 1, 20, 60, 60, 55, 1, 30, 1, 1)


def batch_drift(subject: Subject, texts: Tokens) -> float:
    """The RMS change in the logits, as a share of their spread."""
    alone = subject.logits(texts[0, : sum(_CHUNK_LENGTHS)])
    subject.rows.tokens[:] = texts[:ROWS]
    start, batched = 0, []
    for length in _CHUNK_LENGTHS:
        chunks = [Chunk(row, start, length, 1, length > 1) for row in range(1, ROWS)]
        batched.append(subject.step(*chunks, Chunk(0, start, length, length, length > 1)))
        start += length
    change = np.sqrt(np.square(np.concatenate(batched) - alone).mean())
    return float(change / alone.std(axis=-1).mean())
