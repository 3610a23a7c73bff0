"""One key keeps the line full, while another sends short requests one at a time."""

import asyncio
import random
import secrets
import time
from collections import Counter
from typing import NamedTuple

import aiohttp

from app.cli.bench.words import WORDS
from benchmarks.endurance.client import chat, session
from benchmarks.harness import Server

# Requests that get their slots in one step start together, in no fixed order.
_SAME_MOMENT_SECONDS = 0.005


class Flooded(NamedTuple):
    tokens_a_second: float  # Of prompts and replies, for both keys together.
    least_waiting: float
    statuses: Counter[int]  # Of the light key's requests.
    waits: list[float]  # For a slot, in seconds.
    passed_by: list[int]  # How many heavy requests got a slot during each of those waits.


async def flood(
    server: Server, heavy_key: str, light_key: str, requests: int, seconds: float
) -> Flooded:
    """Keeps `requests` open. With one key for both, they go first come, first served."""
    rng, heavy_starts = random.Random(0), list[float]()
    salt = secrets.token_hex()  # No round finds the prompts of an earlier one in the cache.
    statuses: Counter[int] = Counter()
    waits: list[tuple[float, float]] = []

    async def ask(http: aiohttp.ClientSession, is_heavy: bool) -> None:
        text = " ".join(rng.choices(WORDS, k=rng.randint(5, 40)))
        body = chat(text, max_tokens=rng.randint(8, 56), ignore_eos=True, stream=True)
        body["cache_salt"] = salt
        sent = time.perf_counter()
        async with http.post(f"{server.url}/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data:"):  # The first chunk comes with the slot.
                    break
            if is_heavy:
                heavy_starts.append(time.perf_counter())
            else:
                statuses[response.status] += 1
                waits.append((sent, time.perf_counter()))
            await response.read()

    async def keep_asking(http: aiohttp.ClientSession, is_heavy: bool) -> None:
        while True:
            await ask(http, is_heavy)

    def tokens() -> float:
        return server.metric("prompt_tokens_total") + server.metric("generation_tokens_total")

    def waiting() -> float:
        return server.metric("num_requests_waiting")

    async with session(heavy_key) as heavy, session(light_key) as light:
        clients = [asyncio.create_task(keep_asking(heavy, True)) for _ in range(requests)]
        while len(heavy_starts) < 2 * await asyncio.to_thread(server.metric, "slots_built_total"):
            await asyncio.sleep(0.2)
        clients.append(asyncio.create_task(keep_asking(light, False)))
        before, started, lines = await asyncio.to_thread(tokens), time.perf_counter(), []
        while time.perf_counter() - started < seconds:
            await asyncio.sleep(1)
            lines.append(await asyncio.to_thread(waiting))
        rate = (await asyncio.to_thread(tokens) - before) / (time.perf_counter() - started)
        for client in clients:
            if not client.cancel():
                client.result()
        await asyncio.wait(clients)
    while await asyncio.to_thread(waiting):
        await asyncio.sleep(0.1)
    return Flooded(
        tokens_a_second=rate,
        least_waiting=min(lines),
        statuses=statuses,
        waits=[end - sent for sent, end in waits],
        passed_by=[
            sum(
                sent + _SAME_MOMENT_SECONDS < at < end - _SAME_MOMENT_SECONDS for at in heavy_starts
            )
            for sent, end in waits
        ],
    )
