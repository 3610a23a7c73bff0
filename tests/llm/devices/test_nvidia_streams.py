"""The stand-in for a card runs late, so a missing wait or a reused buffer gives a wrong answer."""

import gc
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch

from llm.backends.cuda.device import NvidiaCard
from tests.support.cards.nvidia import SIDE_STREAMS, Nvidia
from tests.support.cards.streams import Event
from tests.support.cards.workload import prompt
from tests.support.engine import Harness, job
from tests.support.models import make_small


@pytest.fixture
def card(monkeypatch):
    return Nvidia().install(monkeypatch)


def numbers(*values):
    return np.array(values, np.float32)


def test_a_download_is_garbage_without_its_wait(card, monkeypatch):
    device = NvidiaCard()
    assert device.download(device.upload(numbers(1, 2)) * 2)().tolist() == [2, 4]
    monkeypatch.setattr(Event, "synchronize", lambda _: None)
    assert device.download(device.upload(numbers(1, 2)) * 2)().isnan().all()


def test_a_download_waits_for_nothing_that_came_after_it(card):
    device = NvidiaCard()
    values = device.upload(numbers(1, 2))
    first, later = device.download(values), values + 1
    assert first().tolist() == [1, 2]
    assert later.inner.isnan().all()
    assert later.tolist() == [2, 3]


def test_a_staging_buffer_that_is_reused_too_soon_loses_an_upload(card, monkeypatch):
    def two_uploads():
        device = NvidiaCard()
        return [each.item() for each in [device.upload(numbers(1)), device.upload(numbers(2))]]

    assert two_uploads() == [1, 2]
    monkeypatch.setattr(torch.Tensor, "pin_memory", one_buffer_for_each_shape())
    assert two_uploads() == [2, 2]


def one_buffer_for_each_shape():
    buffer = cache(lambda shape, dtype: torch.empty(shape, dtype=dtype, pin_memory=True))
    return lambda values: buffer(values.shape, values.dtype).copy_(values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_either_mistake_changes_a_whole_engines_answer(tmp_path, monkeypatch):
    def answer():
        [result] = harness.run(job(prompt(2), 4, temperature=1.0))
        return result.tokens

    folder = make_small(tmp_path, num_hidden_layers=1, initializer_range=0.5)
    with Harness(folder, backend="torch", dtype="float32") as harness:
        expected = answer()
    card = Nvidia().install(monkeypatch)
    card.runs_kernels = False
    sizes = {"slots": 1, "max_model_len": 32, "max_num_batched_tokens": 2}
    with Harness(folder, device="auto", dtype="float32", **sizes) as harness:
        card.runs_kernels = True
        # The harness reads the logits before each sample, and that wait would hide the mistakes.
        monkeypatch.setattr(harness.backend, "view", lambda *_: numbers())
        assert answer() == expected
        with monkeypatch.context() as mistake:
            mistake.setattr(torch.Tensor, "pin_memory", one_buffer_for_each_shape())
            assert answer() != expected
        assert answer() == expected
        monkeypatch.setattr(Event, "synchronize", lambda _: None)
        assert answer() != expected


@pytest.mark.parametrize(("eagerness", "outcomes"), [(0, {1}), (0.5, {1, 2}), (1, {2})])
def test_an_early_card_overwrites_a_download_that_is_not_read_yet(eagerness, outcomes, monkeypatch):
    def first_download(seed):
        card = Nvidia(eagerness=eagerness, seed=seed).install(monkeypatch)
        values, pinned, copied = (
            card.holding(torch.ones(1)),
            torch.ones(1).pin_memory(),
            card.Event(),
        )
        pinned.copy_(values, non_blocking=True)
        copied.record()
        pinned.copy_(values + 1, non_blocking=True)
        copied.synchronize()
        return pinned.item()

    assert set(map(first_download, range(20))) == outcomes


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_anothers_result_only_if_it_waits(card, waits):
    values, side = torch.ones(1, device="cuda") + 1, card.Stream()
    if waits:
        side.wait_stream(card.current_stream())
    with card.stream(side):
        assert ((values + 1).item() == 3) == waits


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.copy_(torch.ones(2)),
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_a_capture_cannot_wait_for_the_host(card, mistake):
    values = torch.ones(2, device="cuda")
    mistake(values)
    with pytest.raises(RuntimeError, match="when stream is capturing"), card.capture():
        mistake(values)


def test_the_hosts_tensors_and_the_cards_do_not_mix(card):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_replay_needs_its_inputs_and_overwrites_the_pool(card):
    values = torch.ones(1, device="cuda")
    with card.capture() as first:
        values + 1
    with card.capture(first.pool()) as second:
        result = values + 2
    second.replay()
    assert result.item() == 3
    first.replay()
    assert result.isnan().item()
    del values
    with pytest.raises(RuntimeError, match="illegal memory access"):
        first.replay()


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_graph_outlives_a_retired_models_on_the_same_stream(card, is_guarded, monkeypatch):
    if not is_guarded:
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    matrix = torch.ones(2, 2, device="cuda")
    old, *_, new = [NvidiaCard() for _ in range(SIDE_STREAMS + 1)]
    retired, serving = (each.record(lambda: matrix @ matrix) for each in (old, new))
    del retired
    with nullcontext() if is_guarded else pytest.raises(RuntimeError, match="illegal memory"):
        serving.replay()


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_retired_graph_is_not_collected_during_a_capture(card, is_guarded, monkeypatch):
    if not is_guarded:
        monkeypatch.setattr(gc, "disable", lambda: None)
    retired = [NvidiaCard().record(lambda: None)]

    def run():
        if card.current_stream() is not card.default_stream():
            cycle = [retired.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(2 * gc.get_threshold()[0])]  # Enough to start a collection.

    gc.collect(0)
    with nullcontext() if is_guarded else pytest.raises(RuntimeError, match="during capture"):
        NvidiaCard().record(run)
    assert gc.isenabled()
