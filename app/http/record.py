"""What is known of one request, for its log line and its span. Never its text, nor its key."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from app.config.keys import ApiKey
from llm.frontend.events import Timing
from llm.frontend.request import Request

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_MAX_CLIENT_ID_CHARACTERS = 128
_TRACED_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


class Failure(NamedTuple):
    """Why a request was refused or failed."""

    reason: str
    code: str | None
    param: str | None


@dataclass
class Record:
    route: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.perf_counter)
    key: ApiKey | None = None
    model: str | None = None
    status: int | None = None  # Set early by a failure that a stream's 200 would hide.
    client_id: str | None = None  # The client's own X-Request-Id.
    failure: Failure | None = None
    finish_reasons: list[str] = field(default_factory=list)  # One for each finished choice.
    timing: Timing | None = None  # Of the choice that finished last.
    parameters: dict[str, float | None] = field(default_factory=dict)
    trace_id: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    milliseconds: dict[str, int] = field(default_factory=dict)

    @property
    def scope(self) -> str:
        """Only requests of one scope share cached prefixes and stored responses."""
        return self.key.digest if self.key else ""

    def note_parameters(self, request: Request) -> None:
        self.parameters = {"n": request.n, "max_tokens": request.max_tokens}
        self.parameters |= {name: getattr(request.sampling, name) for name in _TRACED_SAMPLING}

    def mark(self, moment: str) -> float:
        seconds = time.perf_counter() - self.arrived
        self.milliseconds[f"{moment}_ms"] = round(seconds * 1000)
        return seconds


RECORD = web.RequestKey("record", Record)
Trace = Callable[[web.Request, Record], None]


class Journal:
    """Counts, traces and logs each request once.

    `quiet_routes` are polled, so they have no spans, and log at the debug level.
    """

    def __init__(
        self, quiet_routes: set[str], count: Callable[[Record], None], trace: Trace | None
    ) -> None:
        self._quiet_routes = quiet_routes
        self._count = count
        self._trace = trace

    @web.middleware
    async def keep(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # The route's pattern: the path itself is the client's text.
        resource = request.match_info.route.resource
        record = request[RECORD] = Record(resource.canonical if resource else "unknown")
        client_id = request.headers.get("X-Request-Id", "")[:_MAX_CLIENT_ID_CHARACTERS]
        record.client_id = client_id.encode(errors="replace").decode()  # It may not be UTF-8.
        try:
            response = await handler(request)
            record.status = record.status or response.status
            return response
        except asyncio.CancelledError:
            record.status = CLIENT_LEFT
            raise
        finally:
            record.mark("total")
            self._count(record)
            is_quiet = record.route in self._quiet_routes
            if self._trace and not is_quiet:
                self._trace(request, record)
            is_denied = record.status in (401, 403)
            _log(request, record, logging.DEBUG if is_quiet and not is_denied else logging.INFO)


def _log(request: web.Request, record: Record, level: int) -> None:
    fields = {"id": record.id, "route": record.route, "status": record.status}
    fields |= {"key": record.key and record.key.name, "model": record.model}
    fields |= {"client_request_id": record.client_id or None, "trace_id": record.trace_id}
    fields["finish_reason"] = ",".join(sorted(set(record.finish_reasons))) or None
    if record.failure:
        fields |= record.failure._asdict() | {"method": request.method, "address": request.remote}
    known = {name: value for name, value in fields.items() if value is not None}
    log.log(level, "Request", extra={"fields": known | record.counts | record.milliseconds})


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        # OpenAI's SDKs read the first, Anthropic's the second.
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = record.id
