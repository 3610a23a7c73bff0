"""Runs a server through the largest bodies, a burst, rounds of reloads, or a soak."""

import argparse
import asyncio
import re
import tempfile
from pathlib import Path

from benchmarks.endurance import bodies, body_cases
from benchmarks.endurance.burst import burst
from benchmarks.endurance.reloads import reloads, write_config
from benchmarks.endurance.soak import soak
from benchmarks.harness import HOTSLOT, SMOL, launched, serving


def _growth(resident_mb: list[float]) -> str:
    before, after = resident_mb
    return f"Resident: {before:,.0f} MB, then {after:,.0f} MB ({after / before - 1:+.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["bodies", "burst", "reloads", "soak"])
    parser.add_argument("--rounds", type=int, default=50, help="Of reloads.")
    parser.add_argument("--minutes", type=float, default=20, help="Of the soak.")
    parser.add_argument("--only", default="", help="A regex for the names of the bodies to send.")
    flags = parser.parse_args()
    if flags.trial == "bodies":
        chosen = (case for case in body_cases.cases() if re.search(flags.only, case.name))
        with serving(bodies.MODEL, *bodies.FLAGS) as server:
            print(bodies.HEADING)
            for result in bodies.bodies(server, chosen):
                print(result.row(), flush=True)
    elif flags.trial == "burst":
        with serving(SMOL) as server:
            verdicts, slowest = asyncio.run(burst(server, 2000))
        print(f"{dict(verdicts)}\nSlowest /health: {slowest:.2f} s")
    elif flags.trial == "reloads":
        with tempfile.TemporaryDirectory() as folder:
            write_config(config := Path(folder, "hotslot.toml"), SMOL)
            with launched([HOTSLOT, "serve", "--config", str(config), "--port", "0"]) as server:
                verdicts, resident = asyncio.run(reloads(server, config, SMOL, flags.rounds, 32))
        print(f"{dict(verdicts)}\n{_growth(resident)}")
    else:
        small_cache = "--kv-cache-memory-bytes", "96M", "--max-model-len", "2048"
        with serving(SMOL, *small_cache, "--speculation", "ngram") as server:
            soaked = asyncio.run(soak(server, 60 * flags.minutes, cache_tokens=4400))
            preemptions = server.metric("num_preemptions_total")
        print(f"{dict(soaked.verdicts)}, {preemptions:.0f} preemptions")
        print(f"{_growth(soaked.resident_mb)}\nSlots and blocks still held: {soaked.held}")


if __name__ == "__main__":
    main()
