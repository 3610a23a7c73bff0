"""The web page's files."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Should a model's output ever become markup, it could still neither run nor call out.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Page:
    def __init__(self) -> None:
        self._files = {
            file.name: (file.read_bytes(), _TYPES[suffix])
            for file in (files("app") / "page").iterdir()
            if (suffix := PurePath(file.name).suffix) in _TYPES
        }

    async def file(self, http: web.Request) -> web.Response:
        if not (found := self._files.get(http.match_info.get("name", "index.html"))):
            raise web.HTTPNotFound
        return web.Response(body=found[0], content_type=found[1], charset="utf-8", headers=_HEADERS)
