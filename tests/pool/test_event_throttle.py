"""Events reach the loop in order, and only those that are not urgent ever wait."""

import asyncio
from functools import partial

from pool.event_throttle import EventThrottle

DEADLINE = 60


def test_events_wait_within_a_pause_until_an_urgent_one_comes():
    async def run():
        throttle, seen, after_each = EventThrottle(pause_seconds=3600), [], []
        for number, is_urgent in enumerate([False, False, False, True, False]):
            throttle.post(partial(seen.append, number), is_urgent)
            await asyncio.sleep(0)
            after_each.append(list(seen))
        return after_each

    assert asyncio.run(run()) == [[0], [0], [0], [0, 1, 2, 3], [0, 1, 2, 3]]


def test_every_event_of_another_thread_arrives_in_order_though_none_is_urgent():
    async def run():
        throttle, seen = EventThrottle(pause_seconds=1e-5), asyncio.Queue()

        def post_all():
            for number in range(20_000):
                throttle.post(partial(seen.put_nowait, number), is_urgent=False)

        async with asyncio.timeout(DEADLINE):
            await asyncio.to_thread(post_all)
            return [await seen.get() for _ in range(20_000)]

    assert asyncio.run(run()) == list(range(20_000))
