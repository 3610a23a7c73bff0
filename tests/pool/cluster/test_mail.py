import asyncio

import pytest

from llm.errors import RequestError
from llm.frontend.events import Failed, Started, Text, Token
from pool.cluster import mail
from pool.cluster.letters import LOST, End, Tray
from pool.cluster.mail import Inbox, Outbox

TOKEN = Token(0, [Text("a\u2028\U0001f600")])


@pytest.fixture
async def inbox():
    inbox = Inbox("127.0.0.1")
    yield inbox
    await inbox.close()


async def everything(tray):
    events = []
    async with asyncio.timeout(60):
        while not isinstance(letter := await tray.take(), End):
            events += letter
    return events, letter


async def test_letters_reach_their_own_request_in_order(inbox):
    outbox, refusal = Outbox(inbox.door), End.of(RequestError("No.", "n", "a_code"))
    large = [TOKEN] * 100_000
    with inbox.address() as (left, _):
        pass
    with inbox.address() as (one, first), inbox.address() as (two, second):
        for each in [
            (left, large),
            (one, [Started(3)]),
            (two, refusal),
            (one, large),
            (one, End()),
        ]:
            outbox.send(*each)
        assert await everything(first) == ([Started(3), *large], End())
        assert await everything(second) == ([], refusal)
    assert (refusal.error().param, refusal.error().code) == ("n", "a_code")


async def test_a_sender_without_the_secret_is_dropped(inbox):
    with inbox.address() as (number, tray):
        stranger = Outbox(inbox.door._replace(secret=bytes(32)))
        stranger.send(number, [TOKEN])
        async with asyncio.timeout(60):
            while not stranger.fault:
                await asyncio.sleep(0.01)
        Outbox(inbox.door).send(number, End())
        assert await everything(tray) == ([], End())


async def test_a_silent_replica_loses_its_own_requests_only(inbox, monkeypatch):
    monkeypatch.setattr(mail, "_HEARTBEAT_SECONDS", 1000)
    monkeypatch.setattr(mail, "SILENCE_SECONDS", 1)
    with inbox.address() as (number, tray), inbox.address() as (_, other):
        outbox = Outbox(inbox.door)
        outbox.send(number, [TOKEN])
        assert await everything(tray) == ([TOKEN], LOST)
        other.put(End())
        assert await everything(other) == ([], End())


async def test_a_door_that_closes_ends_its_requests_and_cannot_be_reached(inbox):
    with inbox.address() as (_, tray):
        await inbox.close()
        assert (await tray.take()).cause == "unavailable"
    outbox = Outbox(inbox.door)
    await outbox.has_tried.wait()
    assert outbox.fault


async def test_a_failure_ends_a_request_after_the_events_before_it():
    tray = Tray()
    for letter in ([], [TOKEN], [TOKEN, Failed("Gone.", is_unavailable=True)], [TOKEN], End()):
        tray.put(letter)
    assert [await tray.take(), await tray.take()] == [[TOKEN, TOKEN], End("unavailable", "Gone.")]
