"""Who may call: API keys, and which web pages."""

import re

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from app.config.keys import find_key
from app.http.errors import ApiError
from app.http.record import RECORD
from app.state import ServerState

_HEADER_NAMES = re.compile(r"[ -~]*")


class Access:
    def __init__(self, state: ServerState, open_routes: set[str]) -> None:
        self._state = state
        self._open_routes = open_routes

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return self._preflight(request)
        keys, record = self._state.config.keys, request[RECORD]
        if self._state.config.requires_key and record.route not in self._open_routes:
            scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
            offered = [bearer * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key", "")]
            by_bearer, by_header = (find_key(keys, each.strip()) for each in offered)
            record.key = by_bearer or by_header
            if not record.key:
                message = "Give a valid API key, as the header Authorization: Bearer KEY."
                raise ApiError(401, message, code="invalid_api_key")
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._state.settings.allowed_origins:
            response.headers.add(hdrs.VARY, "Origin")
        if origin := self._allowed_origin(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "Retry-After, X-Request-Id"

    def _preflight(self, request: web.Request) -> web.Response:
        if not self._allowed_origin(request):
            raise ApiError(403, "This origin is not in the server's allowed-origins.")
        asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        headers = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, DELETE",
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if _HEADER_NAMES.fullmatch(asked) else "",
            hdrs.ACCESS_CONTROL_MAX_AGE: "600",
        }
        return web.Response(status=204, headers=headers)

    def _allowed_origin(self, request: web.Request) -> str | None:
        allowed = {each.lower().rstrip("/") for each in self._state.settings.allowed_origins}
        origin = request.headers.get(hdrs.ORIGIN, "").lower()
        return next((each for each in ("*", origin) if origin and each in allowed), None)
