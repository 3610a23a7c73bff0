"""A load on the ranks holds up the running models, whose watchdog must tell slow from hung."""

import asyncio
import os
import signal
import threading

import pytest
import torch

from llm.backends.device import Device
from llm.backends.tensors.sampler import Sampler
from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError
from llm.frontend.events import Failed
from llm.frontend.request import RawPrompt, Request
from llm.ranks.part import ModelPart
from llm.step import SlotTable
from pool.local_model import LocalModel
from pool.settings import ModelSettings
from tests.e2e.test_ranks import EVEN
from tests.pool.test_catalog import until
from tests.support.small_vocabulary import make_small_checkpoint


def test_sampling_lets_go_of_the_device_after_each_size(monkeypatch):
    sampler = Sampler(Device(), SlotTable(4, 32, 32, 1), 32, has_static_shapes=True)
    lock, turns, seen = DEVICE_LOCKS["cpu"], memoryview(bytearray(1)), []
    monkeypatch.setattr(sampler, "_warm_up_size", lambda *_: seen.append(turns[0]))
    with lock.counting_turns(turns):
        sampler.prepare(torch.zeros(1, 32), 0)
    assert len(set(seen)) == len(seen) > 1


@pytest.mark.slow
async def test_a_rank_that_hangs_in_a_warm_up_fails_the_running_model(tmp_path, monkeypatch):
    folder = make_small_checkpoint(tmp_path, **EVEN)
    settings = ModelSettings(model=str(folder), max_num_seqs=2, tensor_parallel_size=2)
    async with LocalModel.load(settings) as local:
        processes, engine = local.device.processes, local._model.engine
        call, lock = processes.call_together, DEVICE_LOCKS["cpu"]
        has_warmed_up = threading.Event()

        def warm_up_then_hang(function, *arguments):
            assert function is ModelPart.start_counting
            call(function, *arguments)
            has_warmed_up.set()
            os.kill(processes.pids[1], signal.SIGSTOP)
            return call(function, *arguments)

        async def ask():
            request = Request(prompts=(RawPrompt((5, 6)),), max_tokens=2)
            return [each async for some in local.generate(request) for each in some]

        monkeypatch.setattr(processes, "call_together", warm_up_then_hang)
        loading = asyncio.create_task(asyncio.to_thread(LocalModel.load, settings))
        try:
            await until(has_warmed_up.is_set)
            assert lock.holder_progress() > 0
            for _ in range(9):  # No request waits for it yet.
                engine.watch(3)
            assert not local.has_failed

            asking = asyncio.create_task(ask())
            await until(lambda: engine.core.members)
            with monkeypatch.context() as patch:  # It is slow, but it moves.
                patch.setattr(lock, "holder_progress", iter(range(99, 999)).__next__)
                for _ in range(9):
                    engine.watch(3)
            assert not local.has_failed

            for _ in range(4):
                engine.watch(3)
            assert local.has_hung
            assert isinstance((await asking)[-1], Failed)
        finally:
            processes.stop()
            with pytest.raises(LoadError):
                await loading
