"""The ranks' processes and the calls to them, without a model."""

import os
import signal
import subprocess
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from llm.errors import LoadError, RankLostError
from llm.ranks import processes
from llm.ranks.processes import Place, RankProcesses
from tests.support import rank_calls
from tests.support.server import has_ended, wait_until

CPU = min(os.sched_getaffinity(0))
SERVER = """
import sys
from llm.ranks.processes import Place, RankProcesses
from tests.support.rank_calls import hang_with_the_gil
RankProcesses([Place({})]).call(hang_with_the_gil, sys.argv[1])
"""


@pytest.fixture
def ranks():
    ranks = RankProcesses([Place({"CARD": "a"}, frozenset([CPU])), Place({"CARD": "b"})])
    yield ranks
    ranks.stop()
    assert all(map(has_ended, ranks.pids))


def test_each_rank_has_its_place_and_all_share_memory_without_a_file(ranks):
    assert ranks.call(os.getenv, "CARD") == ["a", "b"]
    assert ranks.call_together(os.sched_getaffinity, 0) == [{CPU}, os.sched_getaffinity(0)]
    memory, handle = ranks.share(3)
    ranks.call(rank_calls.write_own_number, handle)
    assert memory[:] == bytes([1, 2, 0])
    assert "/dev/shm" not in Path(f"/proc/{ranks.pids[0]}/maps").read_text()
    ranks.wait_for_drops()
    assert ranks.call(rank_calls.count_kept) == [1, 1]
    del handle
    ranks.wait_for_drops()
    assert ranks.call(rank_calls.count_kept) == [0, 0]


def test_errors_and_the_first_ranks_log_reach_the_server(ranks, caplog):
    with pytest.raises(LoadError, match=r"^rank 1 refuses$"):
        ranks.call(rank_calls.refuse, [1])
    with pytest.raises(RuntimeError, match="modulo by zero") as raised:
        ranks.call_together(divmod, 1, 0)
    assert "ZeroDivisionError" in raised.value.__notes__[0]
    for pid in ranks.pids:  # As when systemd stops a service.
        os.kill(pid, signal.SIGTERM)
    ranks.call_together(rank_calls.say, "Hello")
    assert wait_until(lambda: caplog.messages) == ["Hello from rank 0"]
    assert not ranks.failure


def test_steps_go_on_beside_a_slow_call_which_can_be_given_up(ranks, tmp_path):
    def is_wanted():
        return ranks.call_together(abs, -1) != [1, 1]

    with pytest.raises(CancelledError):
        ranks.call_first(rank_calls.work_until_given_up, tmp_path / "end", is_wanted=is_wanted)
    wait_until((tmp_path / "end").exists)


def test_a_step_that_fails_on_one_rank_ends_those_that_wait_for_it(ranks, monkeypatch):
    monkeypatch.setattr(processes, "_STRAGGLER_SECONDS", 0.1)
    with pytest.raises(RankLostError, match="rank 1 refuses"):
        ranks.call_together(rank_calls.refuse, [1], True)
    assert all(map(has_ended, ranks.pids))


def test_a_rank_that_dies_takes_the_others_along_and_fails_every_call(ranks, tmp_path):
    with ThreadPoolExecutor() as threads:
        step = threads.submit(ranks.call_together, rank_calls.hang_with_the_gil, tmp_path / "hung")
        wait_until((tmp_path / "hung").exists)
        os.kill(ranks.pids[1], signal.SIGKILL)
        with pytest.raises(RankLostError, match="rank 1 of 2 was ended by signal 9"):
            step.result()
    assert all(map(has_ended, ranks.pids))
    for call in (ranks.call, ranks.call_together):
        with pytest.raises(RankLostError, match="rank 1 of 2"):
            call(os.getpid)


def test_even_a_hung_rank_ends_when_the_server_is_killed(tmp_path):
    command = [sys.executable, "-c", SERVER, tmp_path / "hung"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3]) as server:
        wait_until((tmp_path / "hung").exists)
        [rank] = psutil.Process(server.pid).children()
        server.kill()
    wait_until(lambda: has_ended(rank.pid))
