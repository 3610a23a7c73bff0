"""Samples from the shared logits, in C."""

from ctypes import addressof

import numpy as np

from llm.backends.cpu.abi import Op
from llm.backends.cpu.library import Kernels, ThreadPool
from llm.backends.cpu.memory import reserve
from llm.backends.cpu.state import SharedState
from llm.step import SampleRequest


class Sampler:
    def __init__(self, kernels: Kernels, team: ThreadPool, state: SharedState) -> None:
        self._team = team
        self._state = state
        self._tokens = np.zeros(state.rows.count, np.int32)
        self._scratch = reserve(2 * team.size * state.logits.strides[0])
        self._op = Op(
            kernel=kernels.address("sample"),
            step=addressof(state.step),
            input=state.logits.ctypes.data,
            output=self._tokens.ctypes.data,
            memory=self._scratch.ctypes.data,
            input_width=state.logits.shape[1],
        )

    def sample(self, picks: list[SampleRequest]) -> list[int]:
        self._state.stage_picks(picks)
        self._team.run(self._op)
        tokens: list[int] = self._tokens[: len(picks)].tolist()
        return tokens
