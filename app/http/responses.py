"""The routes of the Responses API."""

from functools import partial

from aiohttp import web
from msgspec.structs import replace

from app.http.errors import ApiError, json_response
from app.http.generation import Generation, count_prompt_tokens
from app.http.offload import decoding
from app.http.record import RECORD
from app.http.replies import response_of, sized_response
from app.wire import unsupported
from app.wire.image_limit import within_image_limit
from app.wire.responses.input_items import page_of
from app.wire.responses.reply import ResponsesReply
from app.wire.responses.request import Context, ResponsesBody, decode_responses
from app.wire.responses.store import ResponseStore, Shelf, not_stored
from llm.frontend.request import Request
from pool.service import ModelService


class Responses:
    def __init__(self, generation: Generation, store: ResponseStore) -> None:
        self._generation = generation
        self._store = store

    def routes(self, path: str) -> list[web.RouteDef]:
        return [
            web.post(path, self._generation.with_body(self.create)),
            web.post(f"{path}/input_tokens", self._generation.with_body(self.count_tokens)),
            web.get(f"{path}/{{name}}", self.get),
            web.get(f"{path}/{{name}}/input_items", self.input_items),
            web.delete(f"{path}/{{name}}", self.delete),
        ]

    async def create(self, http: web.Request, data: bytes) -> web.StreamResponse:
        body = await decoding(http, partial(decode_responses, data))
        name, model = self._generation.model(http, body.model)
        shelf = self._store.shelf(http[RECORD].scope)
        context, request = await _read(http, body, model, shelf)
        is_kept = body.store is not False and shelf.is_open
        keep = partial(shelf.put, context.items) if is_kept else None
        reply = ResponsesReply(name, await decoding(http, body.echo), context.toolbox, keep)
        return await self._generation.answer(http, model, request, reply, bool(body.stream))

    async def count_tokens(self, http: web.Request, data: bytes) -> web.Response:
        body = await decoding(http, partial(decode_responses, data))
        _, model = self._generation.model(http, body.model)
        _, request = await _read(http, body, model, self._store.shelf(http[RECORD].scope))
        count = await count_prompt_tokens(model, request)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def get(self, http: web.Request) -> web.Response:
        if http.query.get("stream", "false").lower() != "false":
            raise unsupported.refusal("stream", (False,))
        name = http.match_info["name"]
        if not (body := self._store.shelf(http[RECORD].scope).body(name)):
            raise ApiError(404, not_stored(name))
        return response_of(body)

    async def input_items(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        if (items := self._store.shelf(http[RECORD].scope).input(name)) is None:
            raise ApiError(404, not_stored(name))
        return await sized_response(http, sum(map(len, items)), partial(page_of, items, http.query))

    async def delete(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        if not self._store.shelf(http[RECORD].scope).delete(name):
            raise ApiError(404, not_stored(name))
        return json_response({"id": name, "object": "response", "deleted": True})


async def _read(
    http: web.Request, body: ResponsesBody, model: ModelService, shelf: Shelf
) -> tuple[Context, Request]:
    reads_images = model.stats().reads_images

    def read() -> tuple[Context, Request]:
        context = body.context(shelf, reads_images)
        request = within_image_limit(body.to_request(context), reads_images)
        return context, replace(request, nbytes=http.content.total_bytes + context.stored_bytes)

    stored_bytes = await decoding(http, lambda: shelf.nbytes_of(body.stored_ids()))
    return await decoding(http, read, stored_bytes)
