"""A replica that replays canned tokens, and sends them as many small replicas would."""

import asyncio
import pickle
from collections.abc import AsyncGenerator
from contextvars import ContextVar

from llm.engine.stats import EngineStats
from llm.frontend.events import Event, Finished, Started, Text, Token, Usage
from llm.frontend.request import Request
from pool.cluster.event_channel import EventSender
from pool.cluster.replica import Call, Replica
from pool.process import prepare_process
from pool.service import ModelService, Stats
from pool.settings import ModelSettings
from pool.sizing import PoolSize

# The pace of a real replica in the `chat` workload.
STEP_SECONDS = 0.04
_batch: ContextVar[int] = ContextVar("batch")


class CannedModel:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._steps: dict[int, asyncio.Event] = {}

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        yield [Started(230)]
        tokens = request.max_tokens or 0
        for _ in range(tokens):
            await self._next_step(_batch.get()).wait()
            yield [Token(0, [Text(" word")])]
        yield [Finished(0, "length", Usage(230, 0, tokens))]

    def stats(self) -> Stats:
        counts = dict.fromkeys(EngineStats.__struct_fields__, 0) | {
            "pages": 1,
            "cache_bytes": {},
            "steps": {},
        }
        return Stats(
            engine=EngineStats(**counts),
            facts={},
            max_model_len=8192,
            pool=PoolSize(self._slots, True, "canned"),
            slots_free=self._slots,
            slots_busy=0,
            slots_built=0,
            waiting_for_slot=0,
        )

    def _next_step(self, batch: int) -> asyncio.Event:
        """Each batch steps at its own moment."""
        if batch not in self._steps:
            loop, self._steps[batch] = asyncio.get_running_loop(), asyncio.Event()
            early = 0.002  # A timer may fire that much too soon, which must not add a step.
            wait = (batch * 0.618 * STEP_SECONDS - loop.time() - early) % STEP_SECONDS + early
            loop.call_later(wait, lambda: self._steps.pop(batch).set())
        return self._steps[batch]


class CannedReplica(Replica):
    """A request's `seed` names its batch, which stands for one replica."""

    async def load(self, settings: ModelSettings) -> ModelService:
        prepare_process()
        self._by_batch: dict[int, EventSender] = {}
        return CannedModel(settings.max_num_seqs or 1)

    def _sender_for(self, call: Call) -> EventSender:
        _batch.set(batch := pickle.loads(call.request).sampling.seed)
        if batch not in self._by_batch:
            self._by_batch[batch] = EventSender(call.frontend)
        return self._by_batch[batch]
