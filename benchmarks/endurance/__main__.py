"""Runs a server through one trial of its fairness, its limits or its endurance."""

import argparse
import asyncio
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.endurance import bodies, body_cases
from benchmarks.endurance.answers import answers
from benchmarks.endurance.burst import burst
from benchmarks.endurance.client import KEYS, write_keys
from benchmarks.endurance.flood import Flooded, flood
from benchmarks.endurance.overtaking import overtaking
from benchmarks.endurance.reloads import reloads, write_config
from benchmarks.endurance.soak import soak
from benchmarks.endurance.team_soak import TeamSoak, write_team_config
from benchmarks.harness import (
    HOTSLOT,
    SMOL,
    Figures,
    Server,
    alternate,
    launched,
    markdown,
    serving,
)

_WAITING = 1000
_SETTLING_SECONDS = 180


def _answers(flags: argparse.Namespace) -> None:
    lengths = [5000, 10, 2500, 700, 33, 1, 1500, 64, 300, 3000, 20, 600, *range(40, 60)]
    with _serving_keys("--speculation", "ngram", "--kv-cache-memory-bytes", "192M") as server:
        verdicts = asyncio.run(answers(server, lengths, spread_seconds=10))
        print(f"{dict(verdicts)}, {server.metric('num_preemptions_total'):.0f} preemptions")


def _bodies(flags: argparse.Namespace) -> None:
    def send(cases: Iterator[body_cases.Case], *arguments: str) -> None:
        if chosen := [case for case in cases if re.search(flags.only, case.name)]:
            command = [HOTSLOT, "serve", *arguments, "--port", "0", "--speculation", "off"]
            with launched(command) as server:
                for result in bodies.bodies(server, chosen):
                    print(result.row(), flush=True)

    print(bodies.HEADING)
    send(body_cases.cases(), bodies.MODEL, *bodies.FLAGS)
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "hotslot.toml")).write_text(bodies.POOLING_CONFIG)
        send(body_cases.pooling_cases(), "--config", str(config))


def _burst(flags: argparse.Namespace) -> None:
    with serving(SMOL) as server:
        verdicts, slowest = asyncio.run(burst(server, 2000))
    print(f"{dict(verdicts)}\nSlowest /health: {slowest:.2f} s")


def _flood(flags: argparse.Namespace) -> None:
    fair: list[Flooded] = []

    def measure(light_key: str) -> Figures:
        # A few more, since a client that has had its answer takes a moment to ask again.
        requests = _WAITING + int(server.metric("slots_built_total")) + 16
        flooded = asyncio.run(flood(server, KEYS["heavy"], light_key, requests, seconds=20))
        fair.extend([flooded] * (light_key != KEYS["heavy"]))
        return {"tokens": flooded.tokens_a_second, "waiting": flooded.least_waiting}

    with _serving_keys() as server:
        orders = {"fair": KEYS["light"], "first come, first served": KEYS["heavy"]}
        results = alternate({n: partial(measure, k) for n, k in orders.items()}, flags.rounds or 5)
    print(markdown(results, {"tokens": "Tokens a second", "waiting": "Fewest waiting"}))
    waits = [wait for each in fair for wait in each.waits]
    print(f"The light key's statuses: {dict(sum((each.statuses for each in fair), Counter()))}")
    print(f"Its wait for a slot: {statistics.median(waits):.2f} s, at most {max(waits):.2f} s")
    passed_by = Counter(count for each in fair for count in each.passed_by)
    print(f"Its requests, by how many slots went to others meanwhile: {dict(passed_by)}")


def _overtaking(flags: argparse.Namespace) -> None:
    def measure(share: float) -> Figures:
        return asyncio.run(overtaking(server, share * alone))

    with serving(SMOL) as server:
        alone = asyncio.run(overtaking(server, 0))["long"]
        moments = {f"{share:.0%} in": partial(measure, share) for share in (0.02, 0.4, 0.8)}
        results = alternate(moments, flags.rounds or 3)
    print(
        markdown(results, {"long": "Long, s", "short": "Short, s", "percent": "Short, % of long"})
    )


def _reloads(flags: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_config(config := Path(folder, "hotslot.toml"), SMOL)
        with launched([HOTSLOT, "serve", "--config", str(config), "--port", "0"]) as server:
            verdicts, resident = asyncio.run(reloads(server, config, SMOL, flags.rounds or 50, 32))
    print(f"{dict(verdicts)}\n{_growth(resident)}")


def _soak(flags: argparse.Namespace) -> None:
    small_cache = "--kv-cache-memory-bytes", "96M", "--max-model-len", "2048"
    with serving(SMOL, *small_cache, "--speculation", "ngram") as server:
        soaked = asyncio.run(soak(server, 60 * flags.minutes, cache_tokens=4400))
        preemptions = server.metric("num_preemptions_total")
    print(f"{dict(soaked.verdicts)}, {preemptions:.0f} preemptions")
    print(f"{_growth(soaked.resident_mb)}\nSlots and pages still held: {soaked.held}")


def _team_soak(flags: argparse.Namespace) -> None:
    cases = [case for case in body_cases.cases() if re.search(flags.only, case.name)]
    with tempfile.TemporaryDirectory() as folder:
        write_team_config(config := Path(folder, "hotslot.toml"), bodies.MODEL)
        with launched([HOTSLOT, "serve", "--config", str(config), "--port", "0"]) as server:
            trial = TeamSoak(server.with_key(KEYS["light"]), config, bodies.MODEL, 60)
            soaked = asyncio.run(trial.run(cases, _SETTLING_SECONDS, 60 * flags.minutes))
    for name, verdicts in soaked.verdicts.items():
        print(f"{name}: {dict(verdicts)}")
    print(f"{_growth(soaked.resident_mb)}\nSlots and pages still held: {soaked.held}")


@contextmanager
def _serving_keys(*flags: str) -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(SMOL, "--api-key-file", str(write_keys(Path(folder))), *flags) as server,
    ):
        yield server.with_key(KEYS["light"])


def _growth(resident_mb: list[float]) -> str:
    first, *later = resident_mb
    changes = (f", then {mb:,.0f} MB ({mb / first - 1:+.1%})" for mb in later)
    return f"Resident: {first:,.0f} MB{''.join(changes)}"


_TRIALS = {
    trial.__name__[1:].replace("_", "-"): trial
    for trial in (_answers, _bodies, _burst, _flood, _overtaking, _reloads, _soak, _team_soak)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=_TRIALS)
    parser.add_argument("--rounds", type=int, help="Of flood, overtaking or reloads.")
    parser.add_argument("--minutes", type=float, default=20, help="Of a soak.")
    parser.add_argument("--only", default="", help="A regex for the names of the bodies to send.")
    flags = parser.parse_args()
    _TRIALS[flags.trial](flags)


if __name__ == "__main__":
    main()
