"""A batch's recurrent states as flat arrays, which kernels read."""

from typing import NamedTuple

import numpy as np

from llm.runner.graphs.buckets import ForwardBatch
from llm.step import Tokens

NO_STATE = -1


class StateIndices(NamedTuple):
    pages: Tokens  # [state, page of its entry]
    sources: Tokens  # For each chunk, the state that it starts from. NO_STATE stands for zeros.
    targets: Tokens  # For each token, where the state after it is saved, or NO_STATE.


def index_states(batch: ForwardBatch) -> StateIndices:
    pages: list[list[int]] = []
    sources = np.full(len(batch.chunks), NO_STATE, np.int32)
    targets = np.full(sum(chunk.length for chunk in batch.chunks), NO_STATE, np.int32)
    first_token = 0
    for index, (chunk, states) in enumerate(zip(batch.chunks, batch.states, strict=True)):
        if states.source:
            sources[index] = len(pages)
            pages.append(states.source)
        for position, target in states.targets.items():
            targets[first_token + position - 1 - chunk.start] = len(pages)
            pages.append(target)
        first_token += chunk.length
    return StateIndices(np.array(pages, np.int32), sources, targets)
