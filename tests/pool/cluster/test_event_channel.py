import asyncio

import msgspec
import pytest

from llm.errors import RequestError
from llm.frontend.events import Failed, Started, Text, Token
from pool.cluster import event_channel
from pool.cluster.event_channel import EventReceiver, EventSender
from pool.cluster.frames import LOST, End, Frame, RequestQueue

TOKEN = Token(0, [Text("a\u2028\U0001f600")])


@pytest.fixture
async def receiver():
    receiver = EventReceiver("127.0.0.1")
    yield receiver
    await receiver.close()


async def everything(queue):
    events = []
    async with asyncio.timeout(60):
        while not isinstance(frame := await queue.take(), End):
            events += frame
    return events, frame


async def test_frames_reach_their_own_request_in_order(receiver):
    sender, refusal = EventSender(receiver.frontend), End.of(RequestError("No.", "n", "a_code"))
    large = [TOKEN] * 100_000
    with receiver.open_queue() as (left, _):
        pass
    with receiver.open_queue() as (one, first), receiver.open_queue() as (two, second):
        for each in [
            (left, large),
            (one, [Started(3)]),
            (two, refusal),
            (one, large),
            (one, End()),
        ]:
            sender.send(*each)
        assert await everything(first) == ([Started(3), *large], End())
        assert await everything(second) == ([], refusal)
    assert (refusal.error().param, refusal.error().code) == ("n", "a_code")


async def test_a_request_that_is_not_read_stops_its_own_events_only(receiver):
    sender, made = EventSender(receiver.frontend), []

    async def batches(*sizes):
        for size in sizes:
            made.append(size)
            yield [Started(sum(made) - n) for n in range(size, 0, -1)]

    async def reply(request_id, *sizes):
        await sender.send_events(request_id, batches(*sizes))
        sender.send(request_id, End())

    with receiver.open_queue() as (slow, unread), receiver.open_queue() as (quick, read):
        sending = asyncio.create_task(reply(slow, 1, 3000, 20_000, 5))
        await asyncio.sleep(0)
        sender.send(quick, End())  # It follows all that the other could send.
        assert await everything(read) == ([], End())
        assert made == [1, 3000, 20_000]
        assert len(first := await unread.take()) == 4096
        rest, end = await everything(unread)
        await sending
    assert (first + rest, end) == (list(map(Started, range(23_006))), End())


async def test_a_request_that_waits_for_its_reader_ends_with_the_connection(receiver):
    async def endless():
        while True:
            yield [TOKEN] * 100

    sender = EventSender(receiver.frontend._replace(secret=bytes(32)))  # It will be dropped.
    await asyncio.wait_for(sender.send_events(0, endless()), 60)
    assert sender.fault


async def test_a_sender_without_the_secret_is_dropped(receiver):
    with receiver.open_queue() as (request_id, queue):
        stranger = EventSender(receiver.frontend._replace(secret=bytes(32)))
        stranger.send(request_id, [TOKEN])
        async with asyncio.timeout(60):
            while not stranger.fault:
                await asyncio.sleep(0.01)
        EventSender(receiver.frontend).send(request_id, End())
        assert await everything(queue) == ([], End())


async def test_a_silent_replica_loses_its_own_requests_only(receiver, monkeypatch):
    monkeypatch.setattr(event_channel, "_HEARTBEAT_SECONDS", 1000)
    monkeypatch.setattr(event_channel, "SILENCE_SECONDS", 1)
    with receiver.open_queue() as (request_id, queue), receiver.open_queue() as (_, other):
        sender = EventSender(receiver.frontend)
        sender.send(request_id, [TOKEN])
        assert await everything(queue) == ([TOKEN], LOST)
        other.put(End())
        assert await everything(other) == ([], End())


async def test_a_frontend_that_closes_ends_its_requests_and_cannot_be_reached(receiver):
    with receiver.open_queue() as (_, queue):
        await receiver.close()
        assert (await queue.take()).cause == "unavailable"
    sender = EventSender(receiver.frontend)
    await sender.has_tried.wait()
    assert sender.fault


async def test_a_failure_ends_a_request_after_the_events_before_it():
    queue = RequestQueue()
    for frame in ([], [TOKEN], [TOKEN, Failed("Gone.", is_unavailable=True)], [TOKEN], End()):
        queue.put(frame)
    assert [await queue.take(), await queue.take()] == [[TOKEN, TOKEN], End("unavailable", "Gone.")]


async def test_a_failure_that_the_request_caused_stays_a_refusal():
    failed = Failed.of(RequestError("Invalid.", "response_format", "invalid_answer"))
    queue = RequestQueue()
    queue.put(msgspec.msgpack.decode(msgspec.msgpack.encode([failed]), type=Frame))
    error = (await queue.take()).error()
    assert isinstance(error, RequestError)
    assert (str(error), error.param, error.code) == (
        "Invalid.",
        "response_format",
        "invalid_answer",
    )
