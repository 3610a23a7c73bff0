"""Sends a short prompt while a long one is being read."""

import asyncio
import secrets
import time
from random import Random

from benchmarks.endurance.client import session
from benchmarks.harness import Figures, Server

LONG_TOKENS, SHORT_TOKENS = 8000, 10


async def overtaking(server: Server, delay_seconds: float) -> Figures:
    """The seconds to each prompt's first token. The short one is sent that much later."""

    async def first_token(tokens: int, delay: float) -> float:
        prompt = Random(tokens).choices(range(100, 16000), k=tokens)
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": secrets.token_hex()}
        await asyncio.sleep(delay)
        sent = time.perf_counter()
        async with http.post(f"{server.url}/v1/completions", json=body) as response:
            response.raise_for_status()
        return time.perf_counter() - sent

    async with session() as http:
        long, short = await asyncio.gather(
            first_token(LONG_TOKENS, 0), first_token(SHORT_TOKENS, delay_seconds)
        )
    return {"long": long, "short": short, "percent": 100 * short / long}
