import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import OverloadedError
from llm.events import Failed, Text
from pool.graph_queue import GraphQueue
from pool.sizing import PoolSize
from pool.slot import Slot


def queue_of(slots, pooled=True, max_waiting=100):
    return GraphQueue(PoolSize(slots, pooled, ""), max_waiting, lambda row: [row])


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Client:
    def __init__(self, queue, ready=True):
        self.slot = None
        self.ready, self.leave = asyncio.Event(), asyncio.Event()
        if ready:
            self.ready.set()
        self.task = asyncio.create_task(self._run(queue))

    async def _run(self, queue):
        with queue.enter() as ticket:
            await self.ready.wait()
            self.slot = await queue.lease(ticket)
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
        for action, index, pause in actions:
            if action == "arrive":
                clients.append(Client(queue))
            elif index < len(clients):
                client = clients.pop(index)
                if action == "fail" and client.slot:
                    client.slot.observe(lambda _: None)([Failed("")])
                if action == "finish" and client.slot:
                    client.leave.set()
                else:
                    client.task.cancel()
            if pause:  # Otherwise the next action races with this one.
                await settle()
                holders = [client for client in clients if client.slot]
                assert holders == clients[:slots]
                assert len({holder.slot.context[0] for holder in holders}) == len(holders)
                assert not any(holder.slot.failed for holder in holders)
                assert queue.free == slots - len(holders)
                assert queue.waiting == len(clients) - len(holders)
        for client in clients:
            client.leave.set()
        await asyncio.wait_for(asyncio.gather(*(client.task for client in clients)), 60)
        await settle()
        assert (queue.free, queue.waiting) == (slots, 0)

    asyncio.run(scenario())


async def lease_once(queue, events=None):
    with queue.enter() as ticket:
        slot = await queue.lease(ticket)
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
    assert await lease_once(queue, [Text("a"), Failed("")]) is not await lease_once(queue)
    assert queue.slots_built == 2


async def test_a_request_still_tokenizing_keeps_its_place_and_holds_nobody_up():
    queue = queue_of(1)
    slow, quick, late = Client(queue, ready=False), Client(queue), Client(queue)
    await settle()
    assert quick.slot
    slow.ready.set()
    await settle()
    quick.leave.set()
    await settle()
    assert slow.slot
    assert not late.slot
    slow.leave.set()
    late.leave.set()
    await late.task


def test_free_slots_add_to_the_lines_room():
    queue = queue_of(2, max_waiting=1)
    with queue.enter(), queue.enter(), queue.enter(), pytest.raises(OverloadedError), queue.enter():
        pass
    assert queue.waiting == 0


def test_a_late_event_does_not_reach_the_next_request(caplog):
    slot, first, second = Slot(None), [], []
    old_inlet = slot.observe(first.extend)
    old_inlet([Text("mine")])
    slot.clear()
    slot.observe(second.extend)([Text("yours")])
    old_inlet([Failed("late")])
    assert (first, second) == ([Text("mine")], [Text("yours")])
    assert not slot.failed
    assert caplog.text == ""


def test_the_null_observer_reports_a_stray_event_without_its_text(caplog):
    slot = Slot(None)
    slot.observe(pytest.fail)
    slot.clear()
    slot.deliver(slot.timestamp, [Text("secret")])
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "secret" not in caplog.text
