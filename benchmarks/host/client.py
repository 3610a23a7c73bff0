"""Keeps many streams open on plain sockets, and checks that each token has its own event."""

import json
import random
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from app.cli.bench.words import WORDS

# With the chat template, a prompt has about 230 tokens.
PROMPT_WORDS, REPLY_TOKENS = 190, 256


class Api(NamedTuple):
    path: str
    body: Callable[[str, int], dict[str, Any]]  # From a prompt and a number of tokens.
    has_token: Callable[[Any], object]  # Whether an event carries a token.


def _conversation(prompt: str, tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}


CHAT = Api(
    "/v1/chat/completions",
    _conversation,
    lambda event: event["choices"][0]["delta"].get("content"),
)
CHAT_WITH_LOGPROBS = Api(
    CHAT.path,
    lambda *given: _conversation(*given) | {"logprobs": True, "top_logprobs": 5},
    lambda event: CHAT.has_token(event) and event["choices"][0]["logprobs"]["content"],
)
RESPONSES = Api(
    "/v1/responses",
    lambda prompt, tokens: {"input": prompt, "max_output_tokens": tokens},
    lambda event: event["type"] == "response.output_text.delta",
)
MESSAGES = Api("/v1/messages", _conversation, lambda event: event["type"] == "content_block_delta")


@dataclass
class Counts:
    tokens: int = 0
    writes: int = 0  # The server makes each of its writes one chunk of HTTP's chunked encoding.
    replies: int = 0


class _Stream:
    """One connection, which asks again as soon as a reply has ended."""

    def __init__(self, url: URL, api: Api) -> None:
        self.socket = socket.create_connection((url.host, url.port))
        self._api = api
        self._unread = self._unfinished_event = b""
        self._ask(random.randint(16, REPLY_TOKENS))  # So that replies do not end together.

    def read(self, counts: Counts) -> None:
        if not (received := self.socket.recv(1 << 18)):
            raise RuntimeError("The server has closed a stream.")
        data, at = self._unread + received, 0
        if not self._has_headers and (end := data.find(b"\r\n\r\n")) >= 0:
            if not data.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"A request was refused: {data!r}")
            self._has_headers, at = True, end + 4
        while self._has_headers and (line_end := data.find(b"\r\n", at)) >= 0:
            start = line_end + 2
            if (end := start + int(data[at:line_end], 16)) + 2 > len(data):
                break
            at = end + 2
            if end > start:
                self._take_write(data[start:end], counts)
            else:
                self._end_reply(counts)
        self._unread = data[at:]

    def _take_write(self, data: bytes, counts: Counts) -> None:
        counts.writes += 1
        *events, self._unfinished_event = (self._unfinished_event + data).split(b"\n\n")
        for event in events:
            payload = event.partition(b"data: ")[2]
            if payload.startswith(b"{") and self._api.has_token(msgspec.json.decode(payload)):
                counts.tokens += 1
                self._missing -= 1

    def _end_reply(self, counts: Counts) -> None:
        if self._missing:
            raise RuntimeError(f"A reply had {self._missing} fewer events than tokens.")
        counts.replies += 1
        self._ask(REPLY_TOKENS)

    def _ask(self, tokens: int) -> None:
        self._missing, self._has_headers = tokens, False
        fields = self._api.body(" ".join(random.choices(WORDS, k=PROMPT_WORDS)), tokens)
        body = json.dumps(fields | {"stream": True, "temperature": 0.7, "top_p": 0.9})
        head = f"POST {self._api.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        self.socket.sendall(f"{head}\r\n\r\n{body}".encode())


class Client:
    def __init__(self, url: str, api: Api, streams: int) -> None:
        self._streams = [_Stream(URL(url), api) for _ in range(streams)]
        self._selector = selectors.DefaultSelector()
        for stream in self._streams:
            self._selector.register(stream.socket, selectors.EVENT_READ, stream)

    def read_for(self, seconds: float) -> Counts:
        """Reads each write as soon as it has come."""
        counts, end = Counts(), time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            for key, _ in self._selector.select(left):
                key.data.read(counts)
        return counts

    def close(self) -> None:
        self._selector.close()
        for stream in self._streams:
            stream.socket.close()
