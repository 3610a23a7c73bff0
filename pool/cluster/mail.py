"""Carries events from replicas to a front door, a whole step's in one message.

A Ray message costs about as much as twenty tokens' SSE, so a stream of its own for each request
would spend more on transport than on anything but the model.
"""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Literal

import msgspec
import ray
from msgspec import Struct
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llm.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from llm.events import Event, Failed

Cause = Literal["done", "refused", "overloaded", "unavailable", "failed"]
_ERRORS: dict[Cause, type[Exception]] = {
    "refused": RequestError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
    "failed": GenerationError,
}


class End(Struct, frozen=True):
    """A request's last letter."""

    cause: Cause = "done"
    message: str = ""
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "End":
        if isinstance(error, RequestError):
            return cls("refused", str(error), error.param, error.code)
        causes = (cause for cause, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(next(causes), str(error))

    def error(self) -> Exception:
        if self.cause == "refused":
            return RequestError(self.message, self.param, self.code)
        return _ERRORS[self.cause](self.message)


Letter = list[Event] | End
_BAG = msgspec.msgpack.Decoder(list[tuple[int, Letter]])


class Tray:
    """One request's unread letters. A reader that is behind gets all its events at once."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._end: End | None = None
        self._has_mail = asyncio.Event()

    def put(self, letter: Letter) -> None:
        if self._end or not letter:
            return
        if isinstance(letter, End):
            self._end = letter
        elif isinstance(failed := letter[-1], Failed):
            self._events += letter[:-1]
            self._end = End.of(failed.error())
        else:
            self._events += letter
        self._has_mail.set()

    async def take(self) -> Letter:
        await self._has_mail.wait()
        events, self._events = self._events, []
        if not self._end:
            self._has_mail.clear()
        return events or self._end or []


class _Letterbox:
    """An actor beside the front door, which as Ray's driver cannot be called itself."""

    def __init__(self) -> None:
        self._bags: asyncio.Queue[bytes] = asyncio.Queue()

    async def post(self, bag: bytes) -> None:
        self._bags.put_nowait(bag)

    async def empty(self) -> list[bytes]:
        first = await self._bags.get()
        return [first, *(self._bags.get_nowait() for _ in range(self._bags.qsize()))]


class Inbox:
    """The front door's end."""

    def __init__(self) -> None:
        self._trays: dict[int, Tray] = {}
        self._numbers = count()
        self.is_closed = False
        self._new_letterbox()
        self._collector = asyncio.create_task(self._collect())

    @contextmanager
    def address(self) -> Iterator[tuple[int, Tray]]:
        """Letters that come after the block are dropped."""
        number = next(self._numbers)
        self._trays[number] = Tray()
        try:
            yield number, self._trays[number]
        finally:
            del self._trays[number]

    def close(self) -> None:
        self.is_closed = True
        self._collector.cancel()
        self._tell_all(End("unavailable", "The server is shutting down."))

    def _tell_all(self, end: End) -> None:
        for tray in self._trays.values():
            tray.put(end)

    async def _collect(self) -> None:
        while True:
            try:
                bags = await self.letterbox.empty.remote()
            except RayError:
                await asyncio.sleep(1)
                self._new_letterbox()
                self._tell_all(End("unavailable", "Events from the replicas were lost."))
                continue
            for bag in bags:
                for number, letter in _BAG.decode(bag):
                    if tray := self._trays.get(number):
                        tray.put(letter)

    def _new_letterbox(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(_Letterbox)
        placed = actor.options(num_cpus=0, scheduling_strategy=here, enable_task_events=False)
        self.letterbox, self.name = placed.remote(), uuid.uuid4().hex


class Outbox:
    """A replica's end, for one front door. What comes while a message is under way goes next."""

    def __init__(self, letterbox: Any) -> None:
        self.is_broken = False
        self._letterbox = letterbox
        self._letters: list[tuple[int, Letter]] = []
        self._turn = asyncio.Lock()
        self._next_post: asyncio.Task[None] | None = None

    def send(self, number: int, letter: Letter) -> asyncio.Task[None]:
        """The task ends when the letter has arrived, or the outbox is broken."""
        self._letters.append((number, letter))
        self._next_post = self._next_post or asyncio.create_task(self._post())
        return self._next_post

    async def _post(self) -> None:
        async with self._turn:
            bag, self._letters, self._next_post = msgspec.msgpack.encode(self._letters), [], None
            try:
                if not self.is_broken:  # Later letters must not arrive after a gap.
                    await self._letterbox.post.remote(bag)
            except RayError:
                self.is_broken = True
