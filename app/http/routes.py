"""The HTTP API."""

import time
from contextlib import aclosing

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from app.config.settings import Settings
from app.http import sse
from app.http.errors import ApiError, json_errors, json_response
from app.http.metrics import Metrics
from app.wire.chat_reply import ChatReply
from app.wire.chat_request import decode_chat
from app.wire.completion_reply import CompletionReply
from app.wire.completion_request import decode_completion
from app.wire.reply import Json, Reply
from app.wire.tokenize import decode_detokenize, decode_tokenize
from llm.errors import UnavailableError
from llm.events import Echo
from llm.request import Request
from pool.service import ModelService


class _Api:
    def __init__(self, model: ModelService, settings: Settings) -> None:
        self._model = model
        self._name = settings.served_model_name or settings.model
        self._keep_alive_seconds = settings.sse_keep_alive_seconds
        self._created = int(time.time())
        self.metrics = Metrics(model, self._name)

    async def chat(self, http: web.Request) -> web.StreamResponse:
        body = decode_chat(await http.read())
        self._check_model(body.model)
        request = body.to_request()
        reply = ChatReply(self._name, request, body.includes_usage)
        return await self._answer(http, request, reply, bool(body.stream))

    async def complete(self, http: web.Request) -> web.StreamResponse:
        body = decode_completion(await http.read())
        self._check_model(body.model)
        request = body.to_request()
        reply = CompletionReply(self._name, request, body)
        return await self._answer(http, request, reply, bool(body.stream))

    async def tokenize(self, http: web.Request) -> web.Response:
        tokens = (await self._echo(*decode_tokenize(await http.read()))).tokens
        limit = self._model.stats().max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def detokenize(self, http: web.Request) -> web.Response:
        echo = await self._echo(*decode_detokenize(await http.read()))
        return json_response({"prompt": echo.text})

    async def models(self, http: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._description()]})

    async def model(self, http: web.Request) -> web.Response:
        self._check_model(http.match_info["name"])
        return json_response(self._description())

    async def health(self, http: web.Request) -> web.Response:
        if not self._model.stats().engine.alive:
            raise UnavailableError("The engine has stopped.")
        return json_response({"status": "ok"})

    async def _answer(
        self, http: web.Request, request: Request, reply: Reply, streams: bool
    ) -> web.StreamResponse:
        async with aclosing(self.metrics.timed(self._model.generate(request))) as events:
            if not streams:
                return json_response(await reply.whole(events))
            async with aclosing(reply.chunks(events)) as chunks:
                return await sse.stream(http, chunks, self._keep_alive_seconds)

    async def _echo(self, name: str | None, request: Request) -> Echo:
        self._check_model(name)
        events = [event async for batch in self._model.generate(request) for event in batch]
        return next(event for event in events if isinstance(event, Echo))

    def _description(self) -> Json:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "hotslot",
            "max_model_len": self._model.stats().max_model_len,
        }

    def _check_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"The model {name[:200]!r} is not served here; {self._name!r} is."
            raise ApiError(404, message, "model", "model_not_found")


def build_app(model: ModelService, settings: Settings) -> web.Application:
    api = _Api(model, settings)
    app = web.Application(middlewares=[json_errors], client_max_size=settings.max_body_bytes)
    app.router.add_post("/v1/chat/completions", api.chat)
    app.router.add_post("/v1/completions", api.complete)
    app.router.add_post("/tokenize", api.tokenize)
    app.router.add_post("/detokenize", api.detokenize)
    app.router.add_get("/v1/models", api.models)
    app.router.add_get("/v1/models/{name:.+}", api.model)
    app.router.add_get("/health", api.health)
    app.router.add_get("/metrics", make_aiohttp_handler(api.metrics.registry))
    return app
