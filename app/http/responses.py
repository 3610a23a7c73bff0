"""The routes of the Responses API."""

from functools import partial

from aiohttp import web

from app.http.errors import ApiError, json_response
from app.http.generation import Generation
from app.http.record import RECORD
from app.wire import unsupported
from app.wire.responses.reply import ResponsesReply
from app.wire.responses.request import decode_responses
from app.wire.responses.store import ResponseStore, not_stored


class Responses:
    def __init__(self, generation: Generation, store: ResponseStore) -> None:
        self._generation = generation
        self._store = store

    def routes(self, path: str) -> list[web.RouteDef]:
        return [
            web.post(path, self._generation.with_body(self.create)),
            web.get(f"{path}/{{name}}", self.get),
            web.delete(f"{path}/{{name}}", self.delete),
        ]

    async def create(self, http: web.Request, data: bytes) -> web.StreamResponse:
        body = decode_responses(data)
        name, model = self._generation.model(http, body.model)
        shelf = self._store.shelf(http[RECORD].scope)
        conversation = body.conversation(shelf)
        request = body.to_request(conversation)
        is_kept = body.store is not False and shelf.is_open
        keep = partial(shelf.put, conversation) if is_kept else None
        reply = ResponsesReply(name, body.echo(), keep)
        return await self._generation.answer(http, model, request, reply, bool(body.stream))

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
