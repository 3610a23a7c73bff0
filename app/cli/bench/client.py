"""Sends one request of random words."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from app.cli.api_client import RemoteError, Reply, stream_chat
from app.cli.bench.words import WORDS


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
        text = f"{self.words(words)}\nWrite a very long story with these words."
        messages = [{"role": "system", "content": system}] if system else []
        body = {"messages": [*messages, {"role": "user", "content": text}], "max_tokens": out}
        reply = reply or Reply()
        await stream_chat(self.http, self.url, body | self.fields, reply)
        if not (reply.arrivals and reply.output_tokens):
            raise RemoteError("a stream ended without text or without usage")
        self.on_reply()
        return reply
