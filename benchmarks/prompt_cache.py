"""A long prompt computed, then restored after a restart.

[ROUNDS=5] python -m benchmarks.prompt_cache [SERVER FLAGS]
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks.harness import SMOL, Figures, Server, markdown, serving

ROUNDS = int(os.environ.get("ROUNDS", 5))
PROMPT = random.Random(0).choices(range(1000, 40000), k=7000)


def first_token(server: Server) -> tuple[float, dict[str, Any]]:
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    started = time.perf_counter()
    with urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode()) as reply:
        return time.perf_counter() - started, json.load(reply)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round() -> Figures:
    """Each figure has a server of its own."""
    with serving(SMOL, *sys.argv[1:]) as server:
        off, expected = first_token(server)
    figures = {"off": off}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("saving", "warm", "cold"):
            if name == "cold":
                drop_from_page_cache(Path(folder))
            with serving(SMOL, "--prompt-cache-dir", folder, *sys.argv[1:]) as server:
                figures[name], reply = first_token(server)
                figures["tokens"] = server.metric("prompt_cache_restored_tokens_total")
                figures["mb"] = server.metric("prompt_cache_read_bytes_total") / 1e6
            if reply["choices"] != expected["choices"]:
                sys.exit(f"The {name} server's logprobs differ from those without a prompt cache.")
    return figures | {f"{name} %": 100 * figures[name] / off for name in ("warm", "cold")}


def main() -> None:
    rounds = [one_round() for _ in range(ROUNDS)]
    summaries: dict[str, Any] = {"Median": statistics.median, "Least": min, "Most": max}
    results = {
        title: {key: summary([each[key] for each in rounds]) for key in rounds[0]}
        for title, summary in summaries.items()
    }
    columns = {
        "off": "Computed, s",
        "saving": "Computed and saved, s",
        "warm": "Restored from the page cache, s",
        "warm %": "%",
        "cold": "Restored from the disk, s",
        "cold %": "%",
        "tokens": "Tokens restored",
        "mb": "MB",
    }
    print(markdown(results, columns))


if __name__ == "__main__":
    main()
