"""Four keys at once: a flood, a light user, a seeded mix and the largest bodies, with reloads."""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks.endurance.bodies import send, stored_id_of, warm_up
from benchmarks.endurance.body_cases import CONTEXT, Case
from benchmarks.endurance.client import KEYS, ask, chat, session, write_keys
from benchmarks.endurance.reloads import replace_file, until_retired
from benchmarks.endurance.soak import ask_at_random, still_held
from benchmarks.harness import Server

_FLOOD_CLIENTS, _MIXED_CLIENTS = 64, 6
_SIGHUPS = 100


class TeamSoaked(NamedTuple):
    verdicts: dict[str, Counter[str]]  # By key, and for the reloads.
    resident_mb: list[float]  # At rest with a full cache, after each of the three rounds.
    held: float  # Slots and pages still in use at the end.


def write_team_config(path: Path, model: str, number: int = 0) -> None:
    """Each `number` has other settings than the one before, so the weights are loaded again."""
    lines = [
        f"model = {json.dumps(model)}",
        f"api_key_file = {json.dumps(str(write_keys(path.parent)))}",
        f"max_model_len = {CONTEXT}",
        f"max_num_seqs = {16 + number % 2}",
        'kv_cache_memory_bytes = "160M"',
        "max_wait_seconds = 0",
    ]
    replace_file(path, "\n".join(lines))


class TeamSoak:
    def __init__(self, server: Server, config: Path, model: str, reload_seconds: float) -> None:
        self._server, self._config, self._model = server, config, model
        self._reload_seconds = reload_seconds
        self._bodies = [chat(f"Count from {n}.", max_tokens=8) for n in range(8)]
        self._expected: list[str] = []
        self._verdicts = {name: Counter[str]() for name in (*KEYS, "reloads")}
        self._config_numbers = count(1)
        self._rng = random.Random(0)

    async def run(
        self, cases: Sequence[Case], settling_seconds: float, seconds: float
    ) -> TeamSoaked:
        """Settles, then sends every case once, and then goes on for the rest of `seconds`."""
        async with session(KEYS["light"]) as http:
            self._expected = [(await ask(http, self._server.url, b)).text for b in self._bodies]
        resident = [await self._round(cases, settling_seconds, least_cases=0)]
        end = time.monotonic() + seconds
        resident.append(await self._round(cases, 0, least_cases=len(cases)))
        resident.append(await self._round(cases, end - time.monotonic(), least_cases=1))
        return TeamSoaked(self._verdicts, resident, await still_held(self._server))

    async def _round(self, cases: Sequence[Case], seconds: float, least_cases: int) -> float:
        """Returns the resident MB after it."""
        is_over = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for name in ["light", *["heavy"] * _FLOOD_CLIENTS]:
                group.create_task(self._ask_and_compare(name, is_over))
            for _ in range(_MIXED_CLIENTS):
                group.create_task(self._ask_at_random(is_over))
            group.create_task(self._reload(is_over))
            await asyncio.to_thread(self._send_cases, cases, seconds, least_cases)
            is_over.set()
        await until_retired(self._server)
        await asyncio.to_thread(warm_up, self._server)
        return self._server.memory_mb("VmRSS")

    async def _ask_and_compare(self, name: str, is_over: asyncio.Event) -> None:
        async with session(KEYS[name]) as http:
            while not is_over.is_set():
                number = self._rng.randrange(len(self._bodies))
                body = self._bodies[number] | {"stream": number % 2 > 0}
                outcome = await ask(http, self._server.url, body)
                self._verdicts[name][outcome.verdict_beside(self._expected[number])] += 1

    async def _ask_at_random(self, is_over: asyncio.Event) -> None:
        async with session(KEYS["mixed"]) as http:
            while not is_over.is_set():
                self._verdicts["mixed"][await ask_at_random(http, self._server.url, self._rng)] += 1

    def _send_cases(self, cases: Sequence[Case], seconds: float, least_cases: int) -> None:
        server, end = self._server.with_key(KEYS["large"]), time.monotonic() + seconds
        for number, case in enumerate(cycle(self._rng.sample(cases, len(cases)))):
            if number >= least_cases and time.monotonic() > end:
                return
            status, _ = send(server, case, case.body and case.body(), stored_id_of(server, case))
            verdict = "as expected" if status == case.status else f"{case.name}: {status}"
            self._verdicts["large"][verdict] += 1

    async def _reload(self, is_over: asyncio.Event) -> None:
        """Each good config follows a broken one, and a storm of signals."""
        async with session(KEYS["light"]) as http:
            while not is_over.is_set():
                await asyncio.sleep(self._reload_seconds)
                replace_file(self._config, "model = ")
                for _ in range(_SIGHUPS):
                    os.kill(self._server.pid, signal.SIGHUP)
                for is_good in (False, True):
                    if is_good:
                        write_team_config(self._config, self._model, next(self._config_numbers))
                    async with http.post(f"{self._server.url}/v1/config/reload") as response:
                        is_right = response.ok if is_good else response.status == 412
                    self._verdicts["reloads"]["as expected" if is_right else "wrong"] += 1
