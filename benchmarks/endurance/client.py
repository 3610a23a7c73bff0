"""One chat request, and a verdict on how it ended."""

import json
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

KEYS = {name: name.ljust(16, "0") for name in ("heavy", "light", "mixed", "large")}


class Outcome(NamedTuple):
    verdict: str  # whole, refused, bad request, or else what went wrong
    text: str = ""

    def verdict_beside(self, expected: str) -> str:
        return "wrong" if self.verdict == "whole" and self.text != expected else self.verdict


def write_keys(folder: Path) -> Path:
    (path := folder / "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    return path


def session(key: str = "none") -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
        headers={"Authorization": f"Bearer {key}"},
    )


def chat(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | fields


async def ask(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Outcome:
    try:
        async with http.post(f"{url}/v1/chat/completions", json=body) as response:
            text = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        return Outcome(type(error).__name__)
    if response.status == 429 and "Retry-After" in response.headers:
        return Outcome("refused")
    if response.status != 200:
        return Outcome("bad request" if response.status == 400 else f"status {response.status}")
    if not body.get("stream"):
        return Outcome("whole", json.loads(text)["choices"][0]["message"]["content"])
    *chunks, last = (line[6:] for line in text.split("\n") if line.startswith("data: "))
    if last != "[DONE]":
        return Outcome("refused" if not chunks and "server_overloaded" in last else "cut stream")
    deltas = (choice["delta"] for chunk in chunks for choice in json.loads(chunk)["choices"])
    return Outcome("whole", "".join(delta.get("content", "") for delta in deltas))


def slowest_health(url: str, is_over: threading.Event) -> float:
    """Polls /health until the event is set, and returns its slowest answer in seconds."""
    slowest = 0.0
    while not is_over.wait(0.02):
        started = time.perf_counter()
        urllib.request.urlopen(f"{url}/health").close()
        slowest = max(slowest, time.perf_counter() - started)
    return slowest
