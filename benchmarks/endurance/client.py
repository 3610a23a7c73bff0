"""One chat request, and a verdict on how it ended."""

import json
from typing import Any, NamedTuple

import aiohttp


class Outcome(NamedTuple):
    verdict: str  # whole, refused, bad request, or else what went wrong
    text: str = ""


def session() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=600)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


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
