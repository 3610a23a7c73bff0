"""Hands a request to a model in the name of its key, and charges the key for it."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web
from msgspec.structs import replace

from app.http.quotas import BUCKET, TokenBucket
from app.http.record import RECORD
from llm.frontend.events import Event, Started, Token
from llm.frontend.request import Request
from pool.service import ModelService, Stats

# These guess a request's tokens before it has run. Few replies reach their max_tokens.
_BYTES_A_TOKEN = 4
_TYPICAL_REPLY_TOKENS = 256
_TYPICAL_IMAGE_TOKENS = 1024


class KeysModel:
    """A model as one HTTP request may use it."""

    def __init__(self, model: ModelService, http: web.Request) -> None:
        self._model = model
        self._http = http

    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        scope = self._http[RECORD].scope
        request = replace(
            request,
            # A request's own salt can only narrow the scope of its key.
            cache_scope=json.dumps([scope, request.cache_scope]),
            tenant=scope,
            nbytes=max(request.nbytes, self._http.content.total_bytes),
        )
        bucket = self._http.get(BUCKET)
        if not (bucket and request.task):  # Tokenizing is free.
            return self._model.generate(request)
        return self._charged(request, bucket)

    def stats(self) -> Stats:
        return self._model.stats()

    async def _charged(
        self, request: Request, bucket: TokenBucket
    ) -> AsyncGenerator[list[Event], None]:
        """Charges a guess first, or a burst would all pass before any had been counted."""
        bucket.refuse_if_spent()
        reply = min(request.max_tokens or _TYPICAL_REPLY_TOKENS, _TYPICAL_REPLY_TOKENS)
        reply_guess = 0 if request.pooling else reply * request.n * len(request.prompts)
        bucket.charge(charged := _prompt_guess(request) + reply_guess)
        prompt = generated = 0
        try:
            async with aclosing(self._model.generate(request)) as batches:
                async for events in batches:
                    for event in events:
                        if isinstance(event, Started):
                            prompt, generated = event.prompt_tokens, 0
                        generated += isinstance(event, Token)
                    due = prompt + max(generated, reply_guess)
                    bucket.charge(due - charged)
                    charged = due
                    yield events
        finally:
            bucket.charge(prompt + generated - charged)


def _prompt_guess(request: Request) -> int:
    images = request.images
    text_bytes = max(0, request.nbytes - sum(len(image.url) for image in images))
    return text_bytes // _BYTES_A_TOKEN + len(images) * _TYPICAL_IMAGE_TOKENS
