"""How cost grows with clients and with prompt length: python -m benchmarks.scaling"""

import asyncio
import random
import time
from functools import partial

import aiohttp

from app.cli.api_client import Reply
from app.cli.bench.client import Client
from benchmarks.harness import SMOL, Figures, Server, alternate, markdown, serving
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint

ROUNDS = 3
CLIENTS = (1, 4, 16, 64, 160)
PROMPT_TOKENS = (400, 1000, 2000, 4000, 8000)
_TEMPLATE_TOKENS = 40


def ask(server: Server, clients: int, words: int, out: int) -> tuple[list[Reply], float]:
    async def all_at_once() -> list[Reply]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            fields = {"temperature": 0, "ignore_eos": True}
            client = Client(http, f"{server.url}/v1", fields, random.Random())
            return await asyncio.gather(*(client.ask(words, out) for _ in range(clients)))

    started = time.perf_counter()
    return asyncio.run(all_at_once()), time.perf_counter() - started


def with_clients(server: Server, clients: int) -> Figures:
    _, seconds = ask(server, clients, words=20, out=32)
    return {"seconds": seconds, "each": 1000 * seconds / clients}


def with_prompt(server: Server, break_even: float, tokens: int) -> Figures:
    [reply], _ = ask(server, 1, tokens - _TEMPLATE_TOKENS, out=1)
    # Attention makes the job itself grow with the square of the length.
    work = reply.prompt_tokens * (1 + reply.prompt_tokens / 2 / break_even)
    return {"seconds": reply.first_token_s, "each": 1e6 * reply.first_token_s / work}


def main() -> None:
    config = read_config(Checkpoint(SMOL))
    break_even = describe(config).attention_break_even
    with serving(SMOL, "--max-num-seqs", str(max(CLIENTS))) as server:
        crowds = {f"{n} clients": partial(with_clients, server, n) for n in CLIENTS}
        columns = {"seconds": "All answered, s", "each": "For each client, ms"}
        print(markdown(alternate(crowds, ROUNDS), columns))
        prompts = {
            f"{n:,} tokens": partial(with_prompt, server, break_even, n) for n in PROMPT_TOKENS
        }
        columns = {"seconds": "First token, s", "each": "For one token's worth of arithmetic, µs"}
        print(markdown(alternate(prompts, ROUNDS), columns))


if __name__ == "__main__":
    main()
