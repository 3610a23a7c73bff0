"""Every error leaves as OpenAI's error object, or on Anthropic's routes as theirs."""

import logging
import re
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from app.http.record import CLIENT_LEFT, RECORD, Failure
from app.http.redaction import redacted
from llm.errors import GenerationError, OverloadedError, RequestError, UnavailableError

log = logging.getLogger(__name__)

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_QUOTING_STATUSES = (400, 404)  # Only these quote the request's body.
_TOO_LONG = re.compile(r"context length is (\d+) tokens.* resulted in (\d+) tokens")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = headers or {}

    def body(self, request: web.Request) -> dict[str, Any]:
        message = str(self)
        if _speaks_anthropic(request):
            if self.code == "context_length_exceeded":
                message = _prompt_too_long(message)
            elif self.param and self.param not in message:  # Their error has no field for it.
                message = f"{self.param}: {message}"
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            error: dict[str, Any] = {"type": kind, "message": message}
            if self.param == "thread":  # With this, the SDK's tool runner goes on without one.
                error["details"] = {"error_code": "thread_unsupported_request"}
            return {"type": "error", "error": error, "request_id": request[RECORD].id}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, kind)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def _prompt_too_long(message: str) -> str:
    """Adds Anthropic's wording, from which agents learn to compact and by how much."""
    if not (found := _TOO_LONG.search(message)):
        return f"prompt is too long. {message}"
    longest = int(found[1]) - 1  # The reply needs a token.
    return f"prompt is too long: {found[2]} tokens > {longest} maximum. {message}"


def _speaks_anthropic(request: web.Request) -> bool:
    is_shared_route = request.path.startswith(("/models", "/v1/models", "/v3/models"))
    return request.path.startswith(("/messages", "/v1/messages", "/v3/messages")) or (
        is_shared_route and "anthropic-version" in request.headers
    )


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    """Returns what the client is told, and notes the cause in the request's record."""
    told = _converted(error, request)
    if isinstance(error, ApiError | RequestError) and told.status in _QUOTING_STATUSES:
        reason = redacted(str(told), told.param)
    elif isinstance(error, web.HTTPException) and not told.code:  # Its message has the path.
        reason = error.reason
    else:
        reason = str(told)
    request[RECORD].failure = Failure(reason=reason, code=told.code, param=told.param)
    return told


def _converted(error: Exception, request: web.Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case GenerationError():
            return ApiError(500, str(error))
        case OverloadedError():
            return ApiError(429, str(error), code="server_overloaded", headers={"Retry-After": "1"})
        case UnavailableError():
            return ApiError(503, str(error), code="engine_stopped")
        case web.HTTPRequestEntityTooLarge():
            message = f"The request body is over the limit of {request.client_max_size} bytes."
            return ApiError(413, message, code="request_too_large")
        case web.HTTPException():
            return ApiError(error.status, f"{error.reason}: {request.method} {request.raw_path}")
        case ConnectionError():
            return ApiError(CLIENT_LEFT, "The client has left.")
        case web.RequestPayloadError() | HttpProcessingError():
            return ApiError(400, "The request body is not encoded as its headers say.")
    log.error("A handler failed", exc_info=error)
    return ApiError(500, "The server failed to handle this request.")


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        api_error = as_api_error(error, request)
        # Its frames hold the request's body, and a cycle would keep them until a full collection.
        error.__traceback__ = None
        response = json_response(api_error.body(request), api_error.status)
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        response.headers.update(api_error.headers)
        if api_error.status in (408, 503):
            response.force_close()
        return response
