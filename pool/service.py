"""All that the server sees of a model: plain data through two calls."""

from collections.abc import AsyncGenerator
from typing import Protocol

from msgspec import Struct

from llm.engine.stats import EngineStats
from llm.events import Event
from llm.request import Request
from pool.sizing import PoolSize


class Stats(Struct, frozen=True, kw_only=True):
    engine: EngineStats
    facts: dict[str, str]
    max_model_len: int
    pool: PoolSize
    slots_free: int
    slots_busy: int
    slots_built: int
    waiting_for_slot: int


class ModelService(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        """The request's events. Closing the generator cancels it.

        A refusal is raised before the first event: `RequestError`, `OverloadedError` or
        `UnavailableError`.
        """

    def stats(self) -> Stats: ...
