"""A card's runners in a process of their own, with a stand-in card that only that process has."""

import sys
from unittest.mock import Mock

import psutil
import pytest
import torch

from llm.errors import LoadError
from llm.ranks import device as rank_device
from llm.ranks import processes
from llm.ranks.device import open_device
from llm.ranks.executor import RankBuilder
from llm.settings import EngineSettings
from tests.pool.test_catalog import until
from tests.pool.test_swaps import LARGE_CARD, SMALL_CARD, folders, server  # noqa: F401
from tests.support.rank_calls import count_weight_reads
from tests.support.server import ranks_under


@pytest.fixture
def places(monkeypatch):
    """Returns the environments that ranks would get on a machine with four NVIDIA cards."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-a,GPU-b")

    def places(**settings):
        def note(kind, wanted):
            environments.extend(place.environment for place in wanted)
            raise InterruptedError

        environments = []
        monkeypatch.setattr(rank_device, "RankDevices", note)
        with pytest.raises(InterruptedError):
            open_device(EngineSettings(**settings))
        return environments

    return places


def test_each_rank_has_its_own_card_first(places):
    visible = [each["CUDA_VISIBLE_DEVICES"] for each in places(tensor_parallel_size=3)]
    assert visible == ["4,5,GPU-a", "5,GPU-a,4", "GPU-a,4,5"]
    assert places() == [{}]


def test_too_few_cards_are_no_reason_to_serve_on_the_cpu(places):
    with pytest.raises(LoadError, match="is 8, but the device cuda has only 4 visible cards"):
        places(tensor_parallel_size=8)


@pytest.mark.parametrize("device", ["auto", "hpu"])
def test_a_gaudi_that_is_open_refuses_another_size(monkeypatch, device):
    def opened(kind, places):
        return Mock(kind=kind, failure=None, processes=Mock(size=len(places)))

    monkeypatch.setattr(rank_device, "_opened", {})
    monkeypatch.setattr(rank_device, "RankDevices", opened)
    monkeypatch.setattr(rank_device, "visible_cards", lambda *_: ["0", "1"])
    first = open_device(EngineSettings(device=device))
    assert open_device(EngineSettings(device=device)) is first
    other_size = EngineSettings(device=device, tensor_parallel_size=2)
    with pytest.raises(LoadError, match="is 2, but the device hpu is open with a size of 1"):
        open_device(other_size)
    first.failure = "the runner has been stopped"
    assert open_device(other_size).processes.size == 2


def weight_reads(catalog):
    return catalog.models["a"].local.device.processes.call(count_weight_reads)[0]


def give_the_runner_a_card(monkeypatch, memory):
    monkeypatch.setattr(rank_device, "_opened", type(rank_device._opened)())
    program = f"import llm.ranks, tests.support.rank_calls as x; x.serve_with_a_gaudi({memory})"
    monkeypatch.setattr(processes, "PROGRAM", program)
    monkeypatch.setattr(rank_device, "visible_cards", lambda kind, _: ["0"] * (kind == "hpu"))


@pytest.mark.slow
@pytest.mark.parametrize("memory", [SMALL_CARD, LARGE_CARD])
async def test_reloads_keep_the_process_and_the_whole_cache(server, monkeypatch, memory):  # noqa: F811
    give_the_runner_a_card(monkeypatch, memory)
    await server.apply(a=server.model())
    sizes, first, [runner] = server.sizes(), await server.ask(), ranks_under(psutil.Process())

    await server.apply(a=server.model(max_reply_tokens=99))
    assert (server.sizes(), await server.ask()) == (sizes, first)
    assert weight_reads(server.catalog) == 1
    await server.apply(a=server.model("second"))
    assert weight_reads(server.catalog) == 2
    assert server.sizes() == sizes
    assert (second := await server.ask()) != first
    with pytest.raises(LoadError, match="not finite"):
        await server.apply(a=server.model("damaged"))
    assert (server.sizes(), await server.ask()) == (sizes, second)

    assert ranks_under(psutil.Process()) == [runner]
    assert "habana_frameworks" not in sys.modules
    runner.kill()
    await until(lambda: server.catalog.has_failed)


@pytest.mark.slow
async def test_two_models_share_the_process_and_its_graphs_replay(server, monkeypatch):  # noqa: F811
    give_the_runner_a_card(monkeypatch, LARGE_CARD)
    static = server.model(enforce_eager=False, max_num_seqs=2, max_model_len=32)
    await server.apply(a=static, b=server.model("second", max_model_len=32))
    alone = [await server.ask(name) for name in "ab"]
    together = [server.ask(name) for name in "abab"]
    assert [await each for each in together] == alone * 2
    assert alone[0] != alone[1]
    assert server.catalog.models["a"].stats().engine.steps["decode"]["replay"]
    [runner] = ranks_under(psutil.Process())
    runner.kill()


@pytest.mark.slow
async def test_a_swap_that_loses_the_process_brings_the_old_model_back(server, monkeypatch):  # noqa: F811
    give_the_runner_a_card(monkeypatch, SMALL_CARD)
    await server.apply(a=server.model())
    sizes, first, [runner] = server.sizes(), await server.ask(), ranks_under(psutil.Process())
    start = RankBuilder.start

    def start_after_a_death(*arguments):
        monkeypatch.setattr(RankBuilder, "start", start)
        runner.kill()
        return start(*arguments)

    monkeypatch.setattr(RankBuilder, "start", start_after_a_death)
    with pytest.raises(LoadError, match="ended by signal 9"):
        await server.apply(a=server.model(max_reply_tokens=99))  # It keeps the weights.
    assert not server.catalog.has_failed
    assert (server.sizes(), await server.ask()) == (sizes, first)
    assert weight_reads(server.catalog) == 1
    [successor] = ranks_under(psutil.Process())
    successor.kill()
