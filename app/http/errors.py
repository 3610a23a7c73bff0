"""Every error leaves as OpenAI's error object."""

import logging
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from app.http.record import CLIENT_LEFT
from llm.errors import GenerationError, OverloadedError, RequestError, UnavailableError

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case GenerationError():
            return ApiError(500, str(error))
        case OverloadedError():
            return ApiError(429, str(error), code="server_overloaded")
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
        response = json_response(api_error.body, api_error.status)
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        if isinstance(error, OverloadedError):
            response.headers["Retry-After"] = "1"
        if api_error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if api_error.status in (408, 503):
            response.force_close()
        return response
