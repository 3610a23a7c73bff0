"""The HTTP API."""

import time
from contextlib import aclosing

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from app.http import sse
from app.http.errors import ApiError, json_errors, json_response
from app.http.metrics import Metrics
from app.wire.chat_reply import ChatReply
from app.wire.chat_request import decode_chat
from llm.errors import UnavailableError
from pool.service import ModelService


class _Api:
    def __init__(self, model: ModelService, name: str) -> None:
        self._model = model
        self._name = name
        self._created = int(time.time())
        self.metrics = Metrics(model, name)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = decode_chat(await request.read())
        self._check_model(body.model)
        reply = ChatReply(self._name, body.includes_usage)
        async with aclosing(self.metrics.timed(self._model.generate(body.to_request()))) as events:
            if not body.stream:
                return json_response(await reply.whole(events))
            async with aclosing(reply.chunks(events)) as chunks:
                return await sse.stream(request, chunks)

    async def models(self, request: web.Request) -> web.Response:
        model = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "hotslot",
            "max_model_len": self._model.stats().max_model_len,
        }
        return json_response({"object": "list", "data": [model]})

    async def health(self, request: web.Request) -> web.Response:
        if not self._model.stats().engine.alive:
            raise UnavailableError("The engine has stopped.")
        return json_response({"status": "ok"})

    def _check_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"The model {name[:200]!r} is not served here; {self._name!r} is."
            raise ApiError(404, message, "model", "model_not_found")


def build_app(model: ModelService, name: str, max_body_bytes: int) -> web.Application:
    api = _Api(model, name)
    app = web.Application(middlewares=[json_errors], client_max_size=max_body_bytes)
    app.router.add_post("/v1/chat/completions", api.chat)
    app.router.add_get("/v1/models", api.models)
    app.router.add_get("/health", api.health)
    app.router.add_get("/metrics", make_aiohttp_handler(api.metrics.registry))
    return app
