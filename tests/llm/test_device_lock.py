import threading

from llm.device_lock import DeviceLock
from tests.support.engine import Harness
from tests.support.server import wait_until


def test_turns_go_in_order_of_arrival_and_may_be_nested():
    turn, order = DeviceLock(), []

    def take(name):
        with turn, turn:
            order.append((name, turn.is_shared))

    threads = [threading.Thread(target=take, args=[name]) for name in "ab"]
    with turn:
        assert not turn.is_shared
        for waiting, thread in enumerate(threads, 2):
            thread.start()
            wait_until(lambda waiting=waiting: len(turn._line) == waiting)
    take("again")
    assert [name for name, _ in order] == ["a", "b", "again"]
    assert order[0][1]


def test_models_share_one_pool_of_threads(tiny, tiny_experts):
    assert Harness(tiny).backend._pool is Harness(tiny_experts).backend._pool
