"""Which API key a request has, and whether that key may use the route."""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from app.config.keys import find_key
from app.http.errors import ApiError
from app.http.record import RECORD
from app.state import ServerState

# The routes that need one of a key's rights.
RESERVED_ROUTES = {"/v1/config/reload": "reload", "/metrics": "metrics"}


class Access:
    def __init__(self, state: ServerState, open_routes: set[str]) -> None:
        self._state = state
        self._open_routes = open_routes

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        keys, record = self._state.config.keys, request[RECORD]
        if self._state.config.requires_key and record.route not in self._open_routes:
            scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
            offered = [bearer * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key", "")]
            by_bearer, by_header = (find_key(keys, each.strip()) for each in offered)
            record.key = by_bearer or by_header
            if not record.key:
                fault = "The key is not known." if any(offered) else "No key was sent."
                message = f"{fault} Give a valid API key, as the header Authorization: Bearer KEY."
                headers = {"WWW-Authenticate": "Bearer"}
                raise ApiError(401, message, code="invalid_api_key", headers=headers)
            right = RESERVED_ROUTES.get(record.route)
            if right and not getattr(record.key.rights, right):
                message = f"This API key may not use this route: its line has {right}=no."
                raise ApiError(403, message, code="insufficient_permissions")
        return await handler(request)
