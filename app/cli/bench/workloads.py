"""The five workloads. Each returns its own figures, and the replies that they came from."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import NamedTuple

from app.cli.api_client import RemoteError, Reply
from app.cli.bench.client import Client

Outcome = tuple[dict[str, float], list[Reply]]

_LONG_WORDS = 3960


async def _solo(client: Client) -> Outcome:
    replies = [await client.ask(20, 128) for _ in range(3)]
    if any(len(reply.arrivals) < 2 for reply in replies):
        raise RemoteError("a reply came in one piece, so its decode speed is unknown")
    return {"decode_tok_s": statistics.median(reply.decode_tok_s for reply in replies)}, replies


async def _chat(client: Client) -> Outcome:
    async def user() -> list[Reply]:
        return [await client.ask(client.rng.randint(130, 250), 128) for _ in range(2)]

    users = await asyncio.gather(*(user() for _ in range(16)))
    return {}, [reply for replies in users for reply in replies]


async def _long(client: Client) -> Outcome:
    reply = await client.ask(_LONG_WORDS, 2)
    return {"first_token_s": reply.first_token_s, "prompt_tokens": reply.prompt_tokens}, [reply]


async def _prefix(client: Client) -> Outcome:
    system = client.words(1500)
    cold, *warm = [await client.ask(20, 4, system) for _ in range(6)]
    warm_s = statistics.median(reply.first_token_s for reply in warm)
    return {"cold_first_token_s": cold.first_token_s, "warm_first_token_s": warm_s}, warm


async def _stall(client: Client) -> Outcome:
    streams = [Reply() for _ in range(4)]
    tasks = [asyncio.create_task(client.ask(20, 3000, reply=reply)) for reply in streams]
    try:
        while min(len(r.arrivals) for r in streams) < 5 and not any(t.done() for t in tasks):
            await asyncio.sleep(0.02)
        late = await client.ask(_LONG_WORDS, 2)
        end = time.perf_counter()
        ended_early = [task.result() for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for reply in streams:  # A cancelled stream reports no usage.
        reply.output_tokens = reply.output_tokens or len(reply.arrivals)
    marks = [[late.sent, *(t for t in r.arrivals if late.sent < t < end), end] for r in streams]
    figures = {
        "worst_gap_s": max(after - before for m in marks for before, after in pairwise(m)),
        "first_token_s": late.first_token_s,
        "streams_ended_early": len(ended_early),
    }
    return figures, [*streams, late]


class Workload(NamedTuple):
    run: Callable[[Client], Awaitable[Outcome]]
    replies: int
    description: str


WORKLOADS = {
    "solo": Workload(_solo, 3, "1 client, about 60 tokens in and 128 out"),
    "chat": Workload(_chat, 32, "16 clients, 32 requests, about 230 in and 128 out"),
    "long": Workload(_long, 1, "1 client, about 4,000 tokens in"),
    "prefix": Workload(_prefix, 6, "a shared system prompt of about 1,500 tokens"),
    "stall": Workload(_stall, 1, "a prompt of about 4,000 tokens arrives amid 4 streams"),
}
