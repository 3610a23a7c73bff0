import asyncio
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import OverloadedError
from llm.frontend.events import Failed, Text, Token
from pool.graph_queue import GraphQueue
from pool.sizing import PoolSize
from pool.slot import Slot


def queue_of(slots, pooled=True, max_waiting=100):
    return GraphQueue(PoolSize(slots, pooled, ""), max_waiting, lambda row: [row])


def said(text):
    return Token(0, [Text(text)])


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Client:
    def __init__(self, queue, ready=True, wanted=1):
        self.wanted, self.slots = wanted, []
        self.ready, self.leave = asyncio.Event(), asyncio.Event()
        if ready:
            self.ready.set()
        self.task = asyncio.create_task(self._run(queue))

    async def _run(self, queue):
        with queue.enter() as ticket:
            await self.ready.wait()
            self.slots = await queue.lease(ticket, self.wanted)
            await self.leave.wait()


actions = st.tuples(
    st.sampled_from(["arrive", "arrive", "finish", "cancel", "fail"]),
    st.integers(0, 5),
    st.booleans(),
)


@given(st.integers(1, 3), st.booleans(), st.lists(actions, max_size=40))
def test_nothing_leaks_and_slots_go_in_order_of_arrival(slots, pooled, actions):
    async def scenario():
        queue, clients = queue_of(slots, pooled), []
        has_waited_for_several = False  # Others may pass such a request.
        for action, index, pause in actions:
            if action == "arrive":
                clients.append(Client(queue, wanted=1 + index % slots))
                has_waited_for_several |= index % slots > 0 and len(clients) > 1
            elif index < len(clients):
                client = clients.pop(index)
                if action == "fail" and client.slots:
                    client.slots[0].observe(lambda _: None)([Failed("")])
                if action == "finish" and client.slots:
                    client.leave.set()
                else:
                    client.task.cancel()
            if pause:  # Otherwise the next action races with this one.
                await settle()
                holders = [client for client in clients if client.slots]
                totals = accumulate(client.wanted for client in clients)
                if not has_waited_for_several:
                    assert holders == clients[: sum(total <= slots for total in totals)]
                assert holders or not clients
                held = [slot for holder in holders for slot in holder.slots]
                assert len({slot.context[0] for slot in held}) == sum(h.wanted for h in holders)
                assert not any(slot.failed for slot in held)
                assert queue.free == slots - len(held)
                assert queue.waiting == len(clients) - len(holders)
        for client in clients:
            client.leave.set()
        await asyncio.wait_for(asyncio.gather(*(client.task for client in clients)), 60)
        await settle()
        assert (queue.free, queue.waiting) == (slots, 0)

    asyncio.run(scenario())


async def lease_once(queue, events=None):
    with queue.enter() as ticket:
        [slot] = await queue.lease(ticket)
        if events:
            slot.observe(lambda _: None)(events)
        return slot.context


async def test_slots_are_built_at_load_and_reused():
    queue = queue_of(3)
    assert queue.slots_built == 3
    assert await lease_once(queue) is await lease_once(queue)
    assert queue.slots_built == 3


async def test_a_pool_that_is_off_builds_a_context_for_each_request():
    queue = queue_of(3, pooled=False)
    assert queue.slots_built == 0
    assert await lease_once(queue) is not await lease_once(queue)
    assert queue.slots_built == 2


async def test_a_slot_that_failed_is_rebuilt_before_reuse():
    queue = queue_of(1)
    assert await lease_once(queue, [said("a"), Failed("")]) is not await lease_once(queue)
    assert queue.slots_built == 2


async def test_a_request_still_tokenizing_keeps_its_place_and_holds_nobody_up():
    queue = queue_of(1)
    slow, quick, late = Client(queue, ready=False), Client(queue), Client(queue)
    await settle()
    assert quick.slots
    slow.ready.set()
    await settle()
    quick.leave.set()
    await settle()
    assert slow.slots
    assert not late.slots
    slow.leave.set()
    late.leave.set()
    await late.task


async def test_a_ticket_that_leases_again_goes_to_the_back():
    queue = queue_of(1)
    with queue.enter() as ticket:
        await queue.lease(ticket)
        other = Client(queue)
        await settle()
        again = asyncio.create_task(queue.lease(ticket))
        await settle()
        queue.release(ticket, 0)
        await settle()
        assert other.slots
        assert not again.done()
        other.leave.set()
        await again
    assert (queue.free, queue.waiting) == (1, 0)


def test_free_slots_add_to_the_lines_room():
    queue = queue_of(2, max_waiting=1)
    with queue.enter(), queue.enter(), queue.enter(), pytest.raises(OverloadedError), queue.enter():
        pass
    assert queue.waiting == 0


def test_a_late_event_does_not_reach_the_next_request(caplog):
    slot, first, second = Slot(None), [], []
    old_inlet = slot.observe(first.extend)
    old_inlet([said("mine")])
    slot.clear()
    slot.observe(second.extend)([said("yours")])
    old_inlet([Failed("late")])
    assert (first, second) == ([said("mine")], [said("yours")])
    assert not slot.failed
    assert caplog.text == ""


def test_the_null_observer_reports_a_stray_event_without_its_text(caplog):
    slot = Slot(None)
    slot.observe(pytest.fail)
    slot.clear()
    slot.deliver(slot.timestamp, [said("secret")])
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "secret" not in caplog.text


async def test_a_pool_that_shrinks_drops_busy_slots_as_they_end_and_strands_nobody():
    queue = queue_of(3)
    running, wide = Client(queue, wanted=3), Client(queue, wanted=2)
    await settle()
    queue.resize(PoolSize(1, True, ""), max_waiting=5)
    assert (queue.busy, queue.free) == (3, 0)
    running.leave.set()
    await settle()
    assert len(wide.slots) == 2
    wide.leave.set()
    await wide.task
    assert (queue.free, list(queue._slots)) == (1, [0])
