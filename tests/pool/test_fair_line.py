"""How the waiting line and the slots are shared between tenants."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from llm.errors import OverloadedError
from pool import release_rate
from pool.graph_queue import GraphQueue
from pool.sizing import PoolSize


class Line:
    """Requests by name. The letters that a name starts with are its tenant."""

    def __init__(self, slots, max_waiting=1000):
        self.queue = GraphQueue(PoolSize(slots, True, ""), max_waiting, lambda row: row)
        self._open = {}

    async def add(self, name, slots=1, priority=0, tokens=10):
        stack = ExitStack()
        ticket = stack.enter_context(self.queue.enter(name.rstrip("0123456789"), priority))
        lease = asyncio.create_task(self.queue.lease(ticket, slots, tokens))
        self._open[name] = stack, ticket, lease
        await asyncio.sleep(0)

    def end(self, name):
        self._open.pop(name)[0].close()

    @property
    def running(self):
        return [name for name, (_, ticket, _) in self._open.items() if ticket.rows]

    def drain(self):
        order = []
        while self.running:
            order.append(self.running[0])
            self.end(order[-1])
        return order


async def test_a_lone_tenant_fills_the_line_and_another_still_gets_the_next_slot():
    line = Line(8)
    for number in range(1008):
        await line.add(f"heavy{number}")
    assert (line.queue.busy, line.queue.waiting) == (8, 1000)
    with pytest.raises(OverloadedError):
        await line.add("heavy1008")
    for number in range(20):
        await line.add(light := f"light{number}")
        line.end(line.running[0])
        assert light in line.running
        line.end(light)
    line.drain()


async def test_tenants_end_up_with_equal_shares_of_the_slots_and_of_the_line():
    line = Line(6, max_waiting=30)
    for number in range(36):
        await line.add(f"a{number}")
    for number in range(15):
        await line.add(f"b{number}")
    with pytest.raises(OverloadedError):
        await line.add("b15")
    for _ in range(10):
        line.end(line.running[0])
    assert Counter(name[0] for name in line.running) == {"a": 3, "b": 3}
    line.drain()


async def test_with_one_slot_tenants_take_turns_and_priority_orders_only_their_own():
    line = Line(1)
    for name, priority in {"a0": 0, "a1": 0, "a2": -5, "a3": -5, "b0": 7, "b1": 7}.items():
        await line.add(name, priority=priority)
    assert line.drain() == ["a0", "b0", "a2", "b1", "a3", "a1"]


async def test_short_prompts_pass_long_ones_but_only_in_turns():
    line = Line(1)
    for number, tokens in enumerate([8000, 8000, 8000, 10, 10, 10, 10]):
        await line.add(f"a{number}", tokens=tokens)
    assert line.drain() == [f"a{number}" for number in (0, 3, 4, 1, 5, 2, 6)]


@pytest.mark.parametrize("other", ["a", "b"])
async def test_free_slots_serve_others_while_a_wide_request_waits_and_it_does_not_starve(other):
    line = Line(8)
    await line.add("a0")
    await line.add("a1", slots=8)
    await line.add(f"{other}2")
    assert line.running == ["a0", f"{other}2"]
    line.end("a0")
    await line.add(f"{other}3")
    assert line.drain() == [f"{other}2", "a1", f"{other}3"]


async def test_a_heavy_tenant_does_not_pass_a_light_ones_wide_request():
    line = Line(8)
    for number in range(30):
        await line.add(f"heavy{number}")
    await line.add("light0", slots=3)
    for number in range(3):
        line.end(f"heavy{number}")
    assert "light0" in line.running
    line.drain()


async def test_a_key_that_holds_a_slot_gets_another_while_wide_requests_wait_for_it():
    line = Line(8)
    for number in range(3):
        await line.add(f"wide{number}", slots=8)
    await line.add("ana0")
    line.end("wide0")
    await line.add("ana1")
    assert line.running == ["ana0", "ana1"]
    line.drain()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(release_rate, "time", clock)
    return clock


async def test_the_foreseen_wait_follows_the_slots_that_come_free(clock):
    line = Line(8)
    for number in range(20):
        await line.add(f"a{number}")
    for number in range(20, 260):  # Six slots stay held, and one comes free each second.
        clock.now += 1
        line.end(line.running[6])
        await line.add(f"a{number}")
    assert 0.75 * 13 < line.queue.foreseen_wait("a") <= 13
    assert line.queue.foreseen_wait("a", priority=-1) <= 1
    assert line.queue.foreseen_wait("b") == 0
    clock.now += 400
    assert line.queue.foreseen_wait("b") == line.queue.foreseen_wait("a", priority=-1) == 400
    line.drain()
    clock.now += 400
    for number in range(20):
        await line.add(f"a{number}")
    assert line.queue.foreseen_wait("a") == 0
    line.drain()
