"""Whether a text's logits depend on how its steps are cut, or on what shares them."""

import numpy as np

from llm.check.stepper import Stepper
from llm.step import Tokens

# They end past the first span of keys that attention takes at once.
_CHUNK_LENGTHS = (37, 1, 1, 12, 1, 20, 60, 60, 55, 1, 30, 1, 1)


def batch_drift(stepper: Stepper, texts: Tokens) -> float:
    """The RMS change in the logits, as a share of their spread."""
    texts, slots = texts[:, : sum(_CHUNK_LENGTHS)], range(stepper.runner.slots.count)
    alone = stepper.logits(texts[0])
    for slot in slots:
        stepper.begin(slot, texts[slot])
    batched = []
    for length in _CHUNK_LENGTHS:
        others = [stepper.chunk(slot, length) for slot in slots[1:]]
        batched.append(stepper.step(*others, stepper.chunk(0, length, logits=length)))
    change = np.sqrt(np.square(np.concatenate(batched) - alone).mean())
    return float(change / alone.std(axis=-1).mean())
