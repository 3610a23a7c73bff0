"""Sends one streamed request, and notes when each piece arrives."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from app.bench.words import WORDS


class BenchError(Exception):
    """The server could not be measured."""


@dataclass
class Reply:
    sent: float = 0
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass
class Client:
    http: aiohttp.ClientSession
    url: str
    fields: dict[str, Any]  # Sent with every request.
    rng: random.Random
    on_reply: Callable[[], object] = lambda: None

    def words(self, count: int) -> str:
        return " ".join(self.rng.choices(WORDS, k=count))

    async def ask(
        self, words: int, out: int, system: str = "", reply: Reply | None = None
    ) -> Reply:
        """Token counts come from `usage`, so a server may pack several tokens into a chunk."""
        text = f"{self.words(words)}\nWrite a very long story with these words."
        messages = [{"role": "system", "content": system}] if system else []
        body = {
            "messages": [*messages, {"role": "user", "content": text}],
            "max_tokens": out,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = reply or Reply()
        reply.sent = time.perf_counter()
        url = f"{self.url}/chat/completions"
        async with self.http.post(url, json=body | self.fields) as response:
            await check_status(response)
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    _note(reply, msgspec.json.decode(line[5:]))
        if not (reply.arrivals and reply.output_tokens):
            raise BenchError("a stream ended without text or without usage")
        self.on_reply()
        return reply


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = " ".join((await response.text(errors="replace")).split())
        raise BenchError(f"{response.url} answered {response.status}: {text[:300]}")


def _note(reply: Reply, chunk: dict[str, Any]) -> None:
    if "error" in chunk:
        raise BenchError(f"a stream failed: {chunk['error']}")
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        has_text = any(delta.get(key) for key in ("content", "reasoning", "reasoning_content"))
        # A finish on its own is no token, unless the tokens had no text at all.
        if has_text or (choice.get("finish_reason") and not reply.arrivals):
            reply.arrivals.append(time.perf_counter())
    if usage := chunk.get("usage"):
        reply.prompt_tokens = usage["prompt_tokens"]
        reply.output_tokens = usage["completion_tokens"]
