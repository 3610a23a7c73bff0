"""The prefix cache's hit rate on conversations, with one replica and with two."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from app.cli.api_client import Delta, Reply, connect, stream_chat
from app.cli.bench.words import WORDS
from benchmarks.harness import SMOL, Figures, Server, alternate, markdown, serving
from benchmarks.replicas.variants import serving_with

USERS, CONVERSATIONS_EACH, TURNS = 16, 2, 5
_RANDOM_ROUTER = "benchmarks.replicas.random_router:RandomRouter"


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


async def _converse(url: str) -> list[Reply]:
    system, replies = _words(random.Random(-1), 50), []

    async def turn(messages: list[dict[str, str]]) -> str:
        deltas: list[Delta] = []
        replies.append(reply := Reply())
        fields = {"messages": messages, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
        await stream_chat(http, url, fields, reply, deltas.append)
        return "".join(delta.content or "" for delta in deltas)

    async def user(rng: random.Random) -> None:
        for _ in range(CONVERSATIONS_EACH):
            messages = [{"role": "system", "content": system}]
            for _ in range(TURNS):
                await asyncio.sleep(rng.random())
                messages.append({"role": "user", "content": _words(rng, rng.randint(40, 120))})
                messages.append({"role": "assistant", "content": await turn(messages)})

    async with connect(url, None) as http:
        await asyncio.gather(*(user(random.Random(seed)) for seed in range(USERS)))
    return replies


def _measure(start: Callable[[], AbstractContextManager[Server]]) -> Figures:
    with start() as server:
        started = time.perf_counter()
        replies = asyncio.run(_converse(f"{server.url}/v1"))
        seconds = time.perf_counter() - started
        time.sleep(2)  # Replicas report once a second.
        hits, queries = (server.metric(f"prefix_cache_{n}_total") for n in ("hits", "queries"))
    first_token = statistics.median(reply.first_token_s for reply in replies)
    return {"hit_rate": 100 * hits / queries, "first_token": first_token, "seconds": seconds}


def routing(rounds: int) -> str:
    starts = {
        "One replica": partial(serving, SMOL, "--replicas", "1"),
        "Two, by prefix": partial(serving, SMOL, "--replicas", "2"),
        "Two, at random": partial(serving_with, "router", _RANDOM_ROUTER, "--replicas", "2"),
    }
    results = alternate({name: partial(_measure, each) for name, each in starts.items()}, rounds)
    for figures in results.values():
        figures["share"] = 100 * figures["hit_rate"] / results["One replica"]["hit_rate"]
    columns = {
        "hit_rate": "Hit rate, %",
        "share": "% of one replica's",
        "first_token": "Median first token, s",
        "seconds": "All done, s",
    }
    return markdown(results, columns)
