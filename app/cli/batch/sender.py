"""Sends a batch's requests, many at once, and again while the server cannot take them."""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec

from app.cli.api_client import RemoteError, check_status
from app.cli.batch.lines import Line
from app.cli.batch.output import Response
from llm.errors import first_line

log = logging.getLogger(__name__)

# These say nothing about the request, so they are never its result.
_TRANSIENT_STATUSES = {408, 429, 502, 503, 504, 529}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10
_SECONDS_BETWEEN_WARNINGS = 60
_QUOTE_LIMIT = 1000
# A reply comes whole, so the server is silent for as long as it generates.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server that a batch runs on."""

    http: aiohttp.ClientSession
    base_url: str
    concurrency: int  # How many open requests fill its batch.
    is_lost: Callable[[], bool] = lambda: False  # Whether it is known never to answer again.


class _TransientError(RemoteError):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Sender:
    def __init__(
        self, target: Target, retry_seconds: int, record: Callable[[Line, Response], None]
    ) -> None:
        self._target = target
        self._retry_seconds = retry_seconds
        self._record = record
        self._handed_back: deque[Line] = deque()
        self._last_error = ""
        self._warned_at = -math.inf

    async def send_all(self, lines: Iterator[Line], concurrency: int) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(self._work(lines))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._handed_back:
            raise RemoteError(f"{self._last_error}; run the same command again to go on")

    async def _work(self, lines: Iterator[Line]) -> None:
        """Sends one line at a time. A worker that waits in vain leaves its line to the others.

        So a busy server gets fewer requests at once, and with one that is gone all workers end.
        """
        while line := next(lines, None) or (self._handed_back and self._handed_back.popleft()):
            try:
                self._record(line, await self._send_patiently(line))
            except _TransientError as error:
                self._handed_back.append(line)
                self._last_error = str(error).rstrip(".")
                return

    async def _send_patiently(self, line: Line) -> Response:
        deadline, backoff = math.inf, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._send(line)
            except _TransientError as error:
                now, pause = time.monotonic(), error.retry_after or backoff
                deadline = min(deadline, now + self._retry_seconds)
                if now + pause > deadline or self._target.is_lost():
                    raise
                if now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                    log.warning("Trying again for up to %d seconds: %s", self._retry_seconds, error)
                    self._warned_at = now
            # The jitter keeps the workers from all coming back at once.
            await asyncio.sleep(pause * random.uniform(1, 1.25))
            backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)

    async def _send(self, line: Line) -> Response:
        try:
            async with self._target.http.post(
                self._target.base_url + line.path,
                data=aiohttp.BytesPayload(line.body, content_type="application/json"),
                allow_redirects=False,
                timeout=_TIMEOUT,
            ) as reply:
                return await _read(reply)
        except aiohttp.ClientSSLError:
            raise  # Waiting does not mend a certificate.
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise _TransientError(f"cannot reach the server: {first_line(error)}") from error


async def _read(reply: aiohttp.ClientResponse) -> Response:
    try:
        await check_status(reply)
    except RemoteError as error:
        if reply.status in _TRANSIENT_STATUSES:
            pause = _seconds_of(reply.headers.get("Retry-After", ""))
            raise _TransientError(str(error), pause) from error
        if reply.status == 401 or reply.status < 400:  # Every other line would meet the same.
            raise
    text = (await reply.read()).decode(errors="replace")
    try:
        body = msgspec.Raw(msgspec.json.format(text, indent=-1))
    except msgspec.DecodeError:
        if reply.status == 200:
            raise
        body = msgspec.Raw(msgspec.json.encode({"error": {"message": text[:_QUOTE_LIMIT]}}))
    request_id = reply.headers.get("X-Request-Id", "").encode(errors="replace").decode()
    return Response(status_code=reply.status, request_id=request_id, body=body)


def _seconds_of(retry_after: str) -> float:
    """The header holds seconds or a date. Returns 0 if it holds neither."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
