"""Runs one rank on a stand-in for a card, in a process of its own. Collectives go over gloo.

Each is one operation of the card, so it runs late, and is recorded in graphs, like any other.
"""

import os
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import distributed

from llm import runner_loading
from llm.backends.cuda.backend import CudaBackend
from llm.backends.find_device import find_device
from llm.backends.select import select_backend
from llm.check.stepper import Stepper
from llm.rank import Rank
from llm.settings import EngineSettings
from tests.support.cards import gaudi
from tests.support.cards.nvidia import Nvidia

_gloo_reduce, _gloo_gather = distributed.all_reduce, distributed.all_gather


@torch.library.custom_op("stand_in::all_reduce", mutates_args=())
def _all_reduce(x: torch.Tensor, takes_largest: bool) -> torch.Tensor:
    operation = distributed.ReduceOp.MAX if takes_largest else distributed.ReduceOp.SUM
    _gloo_reduce(result := x.clone(), operation)
    return result


@torch.library.custom_op("stand_in::all_gather", mutates_args=())
def _all_gather(x: torch.Tensor, ranks: int) -> torch.Tensor:
    _gloo_gather(parts := [torch.empty_like(x) for _ in range(ranks)], x)
    return torch.stack(parts)


_all_reduce.register_fake(lambda x, _: x.new_empty(x.shape))
_all_gather.register_fake(lambda x, ranks: x.new_empty(ranks, *x.shape))


def _install(kind, rank, monkeypatch):
    if kind == "nvidia":
        card, capture = Nvidia(), CudaBackend.capture

        def capture_if_it_fits(backend, bucket):
            """Only the first rank has the memory for the largest graph."""
            card.largest_graph = 0 if rank.index and bucket.tokens >= 16 else float("inf")
            return capture(backend, bucket)

        monkeypatch.setattr(CudaBackend, "capture", capture_if_it_fits)
    else:
        card = gaudi.Gaudi(256 << 20, is_lazy=kind == "gaudi")
    card.install(monkeypatch)
    gaudi.OPERATORS.update(["all_reduce", "all_gather", "new_empty"])

    def all_reduce(x, op=distributed.ReduceOp.SUM, group=None):
        assert not torch.compiler.is_compiling(), "the bridge bans it from compiled code"
        takes_largest = op == distributed.ReduceOp.MAX
        assert kind != "gaudi" or takes_largest or not card._queued, "a launch must come first"
        x.copy_(_all_reduce(x, takes_largest))

    def all_gather(parts, x, group=None):
        gathered = _all_gather(x, len(parts))
        for index, part in enumerate(parts):
            part.copy_(gathered[index])

    monkeypatch.setattr(distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(distributed, "all_gather", all_gather)


def run_rank(index, count, kind, folder, store, tokens, ends):
    """Returns the logits after each of `ends` tokens, the graphs' buckets and the steps' paths."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=200), world_size=count, rank=index
    )
    rank, monkeypatch = Rank(index, count), pytest.MonkeyPatch()
    _install(kind, rank, monkeypatch)
    monkeypatch.setattr(
        runner_loading, "select_backend", lambda *given: select_backend(*given[:3], rank)
    )
    settings = EngineSettings(
        model=str(folder),
        device="auto",
        dtype="float32" if kind == "nvidia" else "auto",
        max_model_len=32,
        max_num_batched_tokens=16,
        threads=1,
    )
    runner = runner_loading.RunnerLoader(settings, find_device(settings)).load(1)
    (stepper := Stepper(runner)).begin(0, np.array(tokens, np.int32))
    logits = [stepper.step(stepper.chunk(0, size)) for size in np.diff([0, *ends]).tolist()]
    return np.concatenate(logits), sorted(runner.dispatcher.store.graphs), runner.dispatcher.steps
