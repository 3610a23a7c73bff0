"""Reads one connection's HTTP, and refuses what cannot be parsed with our own error object."""

import asyncio
import logging

from aiohttp import web
from aiohttp.http_exceptions import (
    BadHttpMethod,
    BadStatusLine,
    HttpProcessingError,
    InvalidURLError,
    LineTooLong,
)

from app.http.bodies import discard_rest
from app.http.errors import json_response

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
_MAX_URL_BYTES = 8190
_REASONS = {
    BadHttpMethod: "It starts with no HTTP method. The client may be speaking TLS.",
    BadStatusLine: "Its first line is malformed.",
    InvalidURLError: "Its URL is malformed.",
    HttpProcessingError: "Its headers or its body's framing are malformed.",
}


class HttpProtocol(web.RequestHandler):
    def __init__(self, server: web.Server, keep_alive_seconds: int) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=keep_alive_seconds,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=_MAX_URL_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        response, has_left = await super().finish_response(request, resp, start_time)
        if (
            not has_left
            and "Content-Encoding" in request.headers
            and not await discard_rest(request)
        ):
            self.force_close()
        return response, has_left

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # aiohttp's message quotes the request, which may hold a key, so it is never logged.
        fields = {"status": status, "reason": _reason(exc), "code": "invalid_http"}
        log.info("Refused invalid HTTP", extra={"fields": fields})
        error = {
            "message": _explanation(exc),
            "type": "invalid_request_error",
            "param": None,
            "code": "invalid_http",
        }
        response = json_response({"error": error}, status)
        response.force_close()
        return response


def _reason(error: HttpProcessingError) -> str:
    """Says what is wrong without a byte of the request."""
    if isinstance(error, LineTooLong):
        return _explanation(error)
    return next(reason for kind, reason in _REASONS.items() if isinstance(error, kind))


def _explanation(error: HttpProcessingError) -> str:
    if isinstance(error, LineTooLong):
        return f"A header may have {MAX_HEADER_BYTES} bytes, and a URL {_MAX_URL_BYTES}."
    cause = error.message.partition("\n")[0].rstrip(":")[:200]
    return f"The request is not valid HTTP: {cause.encode(errors='replace').decode()}"
