"""Joins a second try of a request to what its client has already been sent."""

from collections import Counter, defaultdict

import msgspec

from llm.errors import UnavailableError
from llm.frontend.events import Event, Failed, Finished, Started


class Resumption:
    """A new try starts from the beginning, and must repeat each event that was passed on."""

    def __init__(self) -> None:
        self._passed: defaultdict[int, list[int]] = defaultdict(list)
        self._seen: Counter[int] = Counter()

    def start_try(self) -> None:
        self._seen.clear()

    def news(self, events: list[Event]) -> list[Event]:
        fresh = []
        for event in events:
            choice = -1 if isinstance(event, Started | Failed) else event.choice
            passed, position = self._passed[choice], self._seen[choice]
            self._seen[choice] += 1
            # The usage of the same reply differs with what was cached.
            same = event.reason if isinstance(event, Finished) else event
            digest = hash(msgspec.msgpack.encode(same))
            if position == len(passed):
                passed.append(digest)
                fresh.append(event)
            elif passed[position] != digest:
                raise UnavailableError("The replica was lost, and no other gave the same reply.")
        return fresh
