"""Calls any OpenAI-compatible server, for `hotslot batch`, `bench` and `chat`."""

import argparse
import errno
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong

from llm.errors import first_line

_SILENCE_LIMIT_SECONDS = 600
_QUOTE_LIMIT = 300
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CUT_OFF = "the reply was cut off before its end"


def without_controls(text: str) -> str:
    """Removes control characters but line feeds and tabs, so no server drives the terminal."""
    return _CONTROLS.sub("", text)


class RemoteError(Exception):
    """The server gave no usable answer. The message is one line, safe to print."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(without_controls(" ".join(message.split())))
        self.code = code


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def thought(self) -> str | None:
        """Servers use either name, and some send the same text under both."""
        return self.reasoning or self.reasoning_content


class _Choice(msgspec.Struct):
    delta: Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str
    task: Any = None  # Other servers have other values.


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


@dataclass
class Reply:
    """One reply's timings. Tokens are counted from `usage`, since a chunk may hold several."""

    sent: float = 0
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    finish_reason: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def decode_tok_s(self) -> float:
        """Tokens a second after the first. It needs at least two arrivals."""
        return (self.output_tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", default="http://127.0.0.1:8000", help="Default: %(default)s.")
    add("--model", help="Default: the server's first model that generates text.")
    key = os.environ.get("OPENAI_API_KEY")
    add("--api-key", type=clean_key, default=key, help="Default: OPENAI_API_KEY.")


def clean_key(text: str) -> str:
    if not text.strip().isprintable():
        raise argparse.ArgumentTypeError("the key holds a control character")
    return text.strip()


def api_root(url: str) -> str:
    """A bare address gets /v1; any other path is taken as the API's root."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
    return url if url.count("/") > 2 else f"{url}/v1"


@asynccontextmanager
async def connect(
    root: str, api_key: str | None, connector: aiohttp.BaseConnector | None = None
) -> AsyncIterator[aiohttp.ClientSession]:
    """Whatever goes wrong with the server inside the block leaves it as a RemoteError."""
    if api_key and re.match(r"\w+://[^/]*@", root):
        raise RemoteError("give a password in the URL or an API key, not both")
    try:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_LIMIT_SECONDS),
            # Some servers close the connection after a stream.
            connector=connector or aiohttp.TCPConnector(force_close=True),
        ) as http:
            yield http
    except aiohttp.ClientPayloadError as error:
        raise RemoteError(_CUT_OFF) from error
    except (msgspec.DecodeError, UnicodeDecodeError, LineTooLong) as error:
        raise RemoteError(f"{root} does not answer in OpenAI's format: {error}") from error
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, UnicodeError) as error:
        raise RemoteError(f"{root} is not a valid HTTP URL") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        is_refused = getattr(error, "errno", None) == errno.ECONNREFUSED
        cause = "no server listens there" if is_refused else first_line(error)
        raise RemoteError(f"cannot reach {root}: {cause}") from error


async def first_model(http: aiohttp.ClientSession, root: str) -> str:
    async with http.get(f"{root}/models") as response:
        await check_status(response)
        models = msgspec.json.decode(await response.read(), type=_Models).data
    return min(models, key=lambda each: each.task in ("embed", "score")).id


async def stream_chat(
    http: aiohttp.ClientSession,
    root: str,
    fields: dict[str, Any],
    reply: Reply,
    on_text: Callable[[Delta], None] = lambda delta: None,
) -> None:
    """Fills in `reply` as the pieces arrive, so that it is of use after a cancellation too."""
    body = {"stream": True, "stream_options": {"include_usage": True}} | fields
    is_done = False
    reply.sent = time.perf_counter()
    async with http.post(f"{root}/chat/completions", json=body) as response:
        await check_status(response)
        async for line in response.content:
            name, _, data = line.partition(b":")
            if name != b"data" or not data.strip():
                continue
            if not line.endswith(b"\n"):
                break
            if not (is_done := data.strip() == b"[DONE]"):
                _note(msgspec.json.decode(data, type=_Chunk), reply, on_text)
    if not (is_done or reply.finish_reason):
        raise RemoteError(_CUT_OFF)


def _note(chunk: _Chunk, reply: Reply, on_text: Callable[[Delta], None]) -> None:
    if chunk.error:
        raise _quoting("the reply failed", chunk.error)
    for choice in chunk.choices or ():
        reply.finish_reason = choice.finish_reason or reply.finish_reason
        if choice.delta and (choice.delta.content or choice.delta.thought):
            reply.arrivals.append(time.perf_counter())
            on_text(choice.delta)
        # A finish on its own is no token, unless the tokens had no text at all.
        elif choice.finish_reason and not reply.arrivals:
            reply.arrivals.append(time.perf_counter())
    if chunk.usage:
        reply.prompt_tokens = chunk.usage.prompt_tokens
        reply.output_tokens = chunk.usage.completion_tokens


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    heading = f"{response.url} answered {response.status}"
    if response.status == 401:
        raise RemoteError(f"{heading}: give a valid key with --api-key or OPENAI_API_KEY")
    text = await response.text(errors="replace")
    try:
        error = msgspec.json.decode(text, type=_Chunk).error
    except msgspec.DecodeError:  # A proxy's page, say.
        error = None
    raise _quoting(heading, error or text)


def _quoting(heading: str, error: object) -> RemoteError:
    details = error if isinstance(error, dict) else {}
    quote = str(details.get("message", error))[:_QUOTE_LIMIT]
    return RemoteError(f"{heading}: {quote}", details.get("code"))
