"""Compares answers under fair scheduling with those that the same requests get alone."""

import asyncio
import random
from collections import Counter
from typing import Any

from benchmarks.endurance.client import KEYS, session
from benchmarks.harness import Server


async def answers(server: Server, lengths: list[int], spread_seconds: float) -> Counter[str]:
    """Sends a prompt of each length alone, and then all of them within `spread_seconds`.

    The first is sent first. Answers are the same if their text and all their logprobs are.
    """
    rng = random.Random(0)
    bodies = [
        {
            "prompt": rng.choices(range(100, 900), k=length),
            "max_tokens": 12,
            "ignore_eos": True,
            "logprobs": 5,
            "temperature": 1,
            "seed": length,
            "n": rng.choice([1, 1, 2]),
            "priority": rng.choice([-1, 0, 0]),
        }
        for length in lengths
    ]

    async def choices(body: dict[str, Any], salt: str, delay: float = 0) -> Any:
        await asyncio.sleep(delay)
        async with (
            session(rng.choice(list(KEYS.values()))) as http,
            http.post(f"{server.url}/v1/completions", json=body | {"cache_salt": salt}) as response,
        ):
            response.raise_for_status()
            return (await response.json())["choices"]

    alone = [await choices(body, "alone") for body in bodies]
    delays = (spread_seconds * index / len(bodies) for index in range(len(bodies)))
    shared = await asyncio.gather(*map(choices, bodies, ["shared"] * len(bodies), delays))
    return Counter("same" if a == b else "different" for a, b in zip(alone, shared, strict=True))
