"""Hands a request to a model in the name of its key."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web
from msgspec.structs import replace

from app.http.record import RECORD
from llm.frontend.events import Event
from llm.frontend.request import Request
from pool.service import ModelService, Stats


class KeysModel:
    """A model as one HTTP request may use it."""

    def __init__(self, model: ModelService, http: web.Request) -> None:
        self._model = model
        self._http = http

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        scope = self._http[RECORD].scope
        request = replace(
            request,
            # A request's own salt can only narrow the scope of its key.
            cache_scope=json.dumps([scope, request.cache_scope]),
            tenant=scope,
            nbytes=max(request.nbytes, self._http.content.total_bytes),
        )
        async with aclosing(self._model.generate(request)) as batches:
            async for events in batches:
                yield events

    def stats(self) -> Stats:
        return self._model.stats()
