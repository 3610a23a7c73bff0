"""Which web pages may call: CORS, and the guard for a server without keys."""

import ipaddress
import re
from contextlib import suppress

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from app.http.errors import ApiError
from app.http.quotas import TOKEN_HEADERS
from app.state import ServerState

_HEADER_NAMES = re.compile(r"[ -~]*")
_EXPOSED_HEADERS = ", ".join(["Retry-After", "X-Request-Id", *TOKEN_HEADERS])
# Apps and browser extensions have schemes of their own, which no web page can send.
_PAGES_ORIGIN = re.compile(r"null|https?://.*", re.IGNORECASE)


class Origins:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return self._preflight(request)
        # A browser lets any page send a plain POST to its user's own machine, without asking.
        is_exposed = request.method == hdrs.METH_POST and not self._state.config.requires_key
        if is_exposed and _is_from_a_foreign_page(request) and not self._allowed_origin(request):
            raise _refusal(request)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._state.settings.allowed_origins:
            response.headers.add(hdrs.VARY, "Origin")
        if origin := self._allowed_origin(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED_HEADERS

    def _preflight(self, request: web.Request) -> web.Response:
        if not self._allowed_origin(request):
            raise _refusal(request)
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


def _refusal(request: web.Request) -> ApiError:
    origin = request.headers.get(hdrs.ORIGIN, "")[:200]
    message = f"The origin {origin!r} is not in the server's allowed-origins."
    return ApiError(403, message, code="origin_not_allowed")


def _is_from_a_foreign_page(request: web.Request) -> bool:
    """Whether it came over loopback from a web page that this server did not serve."""
    origin = request.headers.get(hdrs.ORIGIN, "")
    if not _PAGES_ORIGIN.fullmatch(origin):
        return False
    address, port, *_ = request.get_extra_info("sockname", ("127.0.0.1", 0))
    if not _is_loopback(address) or request.headers.get("Sec-Fetch-Site") == "same-origin":
        return False
    with suppress(ValueError):
        page = URL(origin)
        # Through a forwarded port, only the Host header has the port that the browser uses.
        is_own = page.port == port or origin.partition("://")[2].lower() == request.host.lower()
        return not (is_own and _is_loopback(page.host or ""))
    return True


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")
