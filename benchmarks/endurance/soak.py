"""A seeded mix of good, bad and abandoned requests, on a cache small enough to fill."""

import asyncio
import random
import time
from collections import Counter
from typing import Any, NamedTuple

import aiohttp

from app.cli.bench.words import WORDS
from benchmarks.endurance.client import ask, chat, session
from benchmarks.harness import Server

CLIENTS = 24
_BAD_FIELDS = [{"temperature": 9}, {"messages": []}, {"logit_bias": {"-1": 1}}, {"n": 9999}]
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
_FEATURES = [{}, {"n": 2}, {"logprobs": True, "top_logprobs": 3}, {"response_format": _SCHEMA}]
_FEATURES += [{"temperature": 1, "top_p": 0.9}, {"frequency_penalty": 0.5, "stop": "the"}]


class Soaked(NamedTuple):
    verdicts: Counter[str]
    resident_mb: list[float]  # Once the cache was full, and at the end.
    held: float  # Slots and pages still in use at the end.


def _request(rng: random.Random) -> dict[str, Any]:
    shared = random.Random(rng.randrange(8)).choices(WORDS, k=rng.choice([0, 100]))
    text = " ".join(shared + rng.choices(WORDS, k=rng.randint(1, 200)))
    fields = rng.choice(_BAD_FIELDS if rng.random() < 0.1 else _FEATURES)
    return chat(text, max_tokens=rng.randint(1, 100), stream=rng.random() < 0.5) | fields


async def ask_at_random(http: aiohttp.ClientSession, url: str, rng: random.Random) -> str:
    """Sends one request of the mix, and returns its verdict."""
    patience = rng.expovariate(0.5) if rng.random() < 0.25 else None
    try:
        return (await asyncio.wait_for(ask(http, url, _request(rng)), patience)).verdict
    except TimeoutError:
        return "left"


async def soak(server: Server, seconds: float, cache_tokens: int, seed: int = 0) -> Soaked:
    verdicts: Counter[str] = Counter()

    async def client(rng: random.Random) -> None:
        while not resident or time.monotonic() < end:
            verdicts[await ask_at_random(http, server.url, rng)] += 1

    def computed_tokens() -> float:
        return server.metric("prompt_tokens_total") - server.metric("prefix_cache_hits_total")

    async with session() as http, asyncio.TaskGroup() as group:
        end, resident = time.monotonic() + seconds, list[float]()
        for number in range(CLIENTS):
            group.create_task(client(random.Random(f"{seed} {number}")))
        while await asyncio.to_thread(computed_tokens) < 3 * cache_tokens:
            await asyncio.sleep(0.2)
        resident.append(server.memory_mb("VmRSS"))
    held = await still_held(server)
    return Soaked(verdicts, [*resident, server.memory_mb("VmRSS")], held)


async def still_held(server: Server) -> float:
    """Slots and pages that are in use a minute after the last client has gone."""

    def held() -> float:
        return server.metric("slots", 'state="busy"') + server.metric("kv_cache_usage_perc")

    deadline = time.monotonic() + 60
    while held() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return held()
