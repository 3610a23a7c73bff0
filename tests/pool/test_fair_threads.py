"""Threads that tenants share. Each piece of work runs until the test lets it end."""

import asyncio
import threading

import pytest

from llm.frontend.abandonment import stop_if_abandoned
from pool.fair_threads import LANE_BYTES, THREADS_A_LANE, FairThreads
from tests.support.engine import DEADLINE


class Work:
    def __init__(self, threads, tenant, nbytes=0):
        self.begun, self.may_end, self.ended = (threading.Event() for _ in range(3))
        self.went_on = False
        self.task = asyncio.create_task(threads.run(tenant, nbytes, self._run))

    def _run(self):
        self.begun.set()
        try:
            assert self.may_end.wait(DEADLINE)
            stop_if_abandoned()
            self.went_on = True
        finally:
            self.ended.set()

    async def begins(self):
        assert await asyncio.to_thread(self.begun.wait, DEADLINE)

    async def end(self):
        self.may_end.set()
        await self.task


@pytest.fixture
async def submit():
    threads, submitted = FairThreads("test", most_a_lane=THREADS_A_LANE + 1), []

    def submit(tenant, nbytes=0):
        submitted.append(Work(threads, tenant, nbytes))
        return submitted[-1]

    yield submit
    for work in submitted:
        work.may_end.set()
    await asyncio.wait([work.task for work in submitted])


async def flood(submit, tenant, nbytes=0):
    """Returns the work that runs, and that which waits."""
    works = [submit(tenant, nbytes) for _ in range(THREADS_A_LANE + 3)]
    for work in works[:THREADS_A_LANE]:
        await work.begins()
    return works[:THREADS_A_LANE], works[THREADS_A_LANE:]


def none_begun(works):
    return not any(work.begun.is_set() for work in works)


async def test_a_flood_holds_up_no_other_tenant(submit):
    _, waiting = await flood(submit, "heavy")
    await submit("light").end()
    assert none_begun(waiting)


async def test_small_work_passes_its_tenants_large_work(submit):
    _, waiting = await flood(submit, "one", LANE_BYTES[0] + 1)
    await submit("one", LANE_BYTES[0]).end()
    assert none_begun(waiting)


async def test_a_freed_thread_goes_to_the_tenant_that_has_fewest(submit):
    running, waiting = await flood(submit, "heavy")
    await submit("second").begins()
    third = submit("third")
    await asyncio.sleep(0)
    assert none_begun([third])  # The lane has all the threads that it may.
    await running[0].end()
    await third.begins()
    assert none_begun(waiting)


async def test_cancelled_work_never_begins_and_the_rest_keeps_its_order(submit):
    running, [cancelled, following, last] = await flood(submit, "one")
    cancelled.task.cancel()
    await running[0].end()
    await following.begins()
    assert none_begun([cancelled, last])


async def test_cancelled_work_that_has_begun_stops_at_its_next_check(submit):
    [cancelled, other], [following, *_] = await flood(submit, "one")
    cancelled.task.cancel()
    await asyncio.wait([cancelled.task])
    assert none_begun([following])  # The thread is still taken.
    cancelled.may_end.set()
    await following.begins()
    await other.end()
    await following.end()
    assert [each.went_on for each in (cancelled, other, following)] == [False, True, True]


async def test_work_that_fails_gives_its_thread_back():
    threads = FairThreads("test")
    async with asyncio.timeout(DEADLINE):
        for _ in range(THREADS_A_LANE + 1):
            with pytest.raises(ZeroDivisionError):
                await threads.run("one", 0, lambda: 1 / 0)
