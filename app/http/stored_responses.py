"""The routes that read and delete a stored response."""

from aiohttp import web

from app.http.errors import ApiError, json_response
from app.http.record import RECORD
from app.wire import unsupported
from app.wire.responses.store import ResponseStore, not_stored


class StoredResponses:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    async def get(self, http: web.Request) -> web.Response:
        if http.query.get("stream", "false").lower() != "false":
            raise unsupported.refusal("stream", (False,))
        name = http.match_info["name"]
        if not (body := self._store.shelf(http[RECORD].scope).body(name)):
            raise ApiError(404, not_stored(name))
        return web.Response(body=body, content_type="application/json")

    async def delete(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        if not self._store.shelf(http[RECORD].scope).delete(name):
            raise ApiError(404, not_stored(name))
        return json_response({"id": name, "object": "response", "deleted": True})
