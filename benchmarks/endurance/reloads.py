"""Adds, reloads, resizes and retires models, while clients ask the one that stays."""

import asyncio
import json
from collections import Counter
from pathlib import Path

from benchmarks.endurance.client import ask, chat, session
from benchmarks.harness import Server

_SETTLING_ROUNDS = 2


def write_config(path: Path, model: str, number: int = 0, has_extra: bool = False) -> None:
    """An odd `number` has another context length, so the weights are loaded again."""
    lines = ["max_num_seqs = 16", 'kv_cache_memory_bytes = "64M"', "[models.stays]"]
    lines += [f"model = {json.dumps(model)}", f"max_model_len = {512 + number % 2}"]
    lines += [f"graph_queue_size = {8 if has_extra else 16}"]
    lines += ["[models.extra]", f"model = {json.dumps(model)}", "max_model_len = 512"] * has_extra
    replace_file(path, "\n".join(lines))


def replace_file(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


async def reloads(
    server: Server, config: Path, model: str, rounds: int, clients: int
) -> tuple[Counter[str], list[float]]:
    """How the requests ended, and the resident MB before and after the rounds."""
    verdicts: Counter[str] = Counter()
    bodies = [chat(f"Count from {n}.", model="stays", max_tokens=8) for n in range(clients)]

    async def apply(number: int, has_extra: bool = False) -> None:
        write_config(config, model, number, has_extra)
        async with http.post(f"{server.url}/v1/config/reload") as response:
            response.raise_for_status()

    async def keep_asking(client: int, is_over: asyncio.Event) -> None:
        while not is_over.is_set():
            outcome = await ask(http, server.url, bodies[client] | {"stream": client % 2 > 0})
            verdicts[outcome.verdict_beside(expected[client])] += 1

    async def run(numbers: range) -> float:
        is_over = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for client in range(clients):
                group.create_task(keep_asking(client, is_over))
            for number in numbers:
                await apply(number, has_extra=True)
                verdicts[(await ask(http, server.url, bodies[0] | {"model": "extra"}))[0]] += 1
                await apply(number)
            is_over.set()
        await apply(numbers.stop)  # So that each size is that of a model with an empty cache.
        await until_retired(server)
        return server.memory_mb("VmRSS")

    async with session() as http:
        expected = [(await ask(http, server.url, body)).text for body in bodies]
        before = await run(range(1, 1 + _SETTLING_ROUNDS))
        return verdicts, [before, await run(range(4, 4 + rounds))]


async def until_retired(server: Server) -> None:
    async with asyncio.timeout(300):
        while await asyncio.to_thread(server.metric, "models_retiring"):
            await asyncio.sleep(0.05)
