"""The routes that run a model or its tokenizer."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from app.http.admission import TenantModel
from app.http.bodies import read_body
from app.http.errors import json_response
from app.http.held_bytes import HeldBytes
from app.http.image_fetching import FetchingModel
from app.http.metrics import Metrics
from app.http.offload import decoding
from app.http.record import RECORD
from app.http.replies import ReplySender, sized_response
from app.http.status import find_model, refuse_other_task, refuse_unless_ready
from app.state import ServerState
from app.wire.anthropic.context_edits import ContextManagement, Edited, apply_edits
from app.wire.anthropic.reply import MessagesReply
from app.wire.anthropic.request import decode_messages
from app.wire.chat.reply import ChatReply, FunctionCallReply
from app.wire.chat.request import ChatBody, decode_chat
from app.wire.completions.reply import CompletionReply
from app.wire.completions.request import decode_completion
from app.wire.encoding import Numbers
from app.wire.image_limit import within_image_limit
from app.wire.reply import Reply, ReplyName
from app.wire.tokenize import decode_detokenize, decode_tokenize
from llm.errors import RequestError
from llm.frontend.events import Echo
from llm.frontend.request import Request
from pool.service import ModelService


class Generation:
    def __init__(self, state: ServerState, metrics: Metrics) -> None:
        self._state = state
        self._metrics = metrics
        self._held = HeldBytes(state.settings.max_body_bytes)

    def with_body(
        self, route: Callable[[web.Request, bytes], Awaitable[web.StreamResponse]]
    ) -> Handler:
        async def handle(http: web.Request) -> web.StreamResponse:
            timeout = self._state.settings.client_timeout_seconds
            async with read_body(http, self._held, timeout) as data:
                return await route(http, data)

        return handle

    async def chat(self, http: web.Request, data: bytes) -> web.StreamResponse:
        body = await decoding(http, partial(decode_chat, data))
        name, model = self.model(http, body.model)
        request = await _conversation(http, model, body.to_request)
        if body.documents:
            await _refuse_unread_documents(http, model, body, request)
        kind = FunctionCallReply if body.functions else ChatReply
        reply = kind(name, request, body.includes_usage)
        return await self.answer(http, model, request, reply, bool(body.stream))

    async def complete(self, http: web.Request, data: bytes) -> web.StreamResponse:
        body = await decoding(http, partial(decode_completion, data))
        name, model = self.model(http, body.model)
        request = await decoding(http, body.to_request)
        reply = CompletionReply(name, request, body)
        return await self.answer(http, model, request, reply, bool(body.stream))

    async def message(self, http: web.Request, data: bytes) -> web.StreamResponse:
        body = await decoding(http, partial(decode_messages, data))
        name, model = self.model(http, body.model)
        request, applied_edits = await _conversation(http, model, body.to_request), None
        if edits := body.context_management:
            request, applied_edits, _ = await _edit(http, model, edits, request)
        reply = MessagesReply(name, body.hides_thinking, applied_edits)
        return await self.answer(http, model, request, reply, bool(body.stream))

    async def count_tokens(self, http: web.Request, data: bytes) -> web.Response:
        body = await decoding(http, partial(decode_messages, data))
        _, model = self.model(http, body.model)
        request = await _conversation(http, model, body.to_request)
        original = await count_prompt_tokens(model, request)
        if not (edits := body.context_management):
            return json_response({"input_tokens": original})
        tokens = (await _edit(http, model, edits, request, original)).tokens
        report = {"original_input_tokens": original}
        return json_response({"input_tokens": tokens, "context_management": report})

    async def tokenize(self, http: web.Request, data: bytes) -> web.Response:
        name, given = await decoding(http, partial(decode_tokenize, data))
        _, model = self.model(http, name)
        request = await _conversation(http, model, lambda: given)
        tokens, limit = (await echo_of(model, request)).tokens, model.stats().max_model_len
        body = {"count": len(tokens), "max_model_len": limit, "tokens": Numbers(tokens)}
        return await sized_response(http, tokens.nbytes, lambda: body)

    async def detokenize(self, http: web.Request, data: bytes) -> web.Response:
        name, request = await decoding(http, partial(decode_detokenize, data))
        text = (await echo_of(self.model(http, name)[1], request)).text
        return await sized_response(http, len(text), lambda: {"prompt": text})

    def model(self, http: web.Request, asked: str | None) -> tuple[ReplyName, ModelService]:
        refuse_unless_ready(self._state)
        name, model = find_model(self._state, asked)
        http[RECORD].model = name
        fetching = FetchingModel(model, self._state.settings, self._held)
        return ReplyName(http[RECORD].id, name), TenantModel(fetching, http)

    async def answer(
        self, http: web.Request, model: ModelService, request: Request, reply: Reply, streams: bool
    ) -> web.StreamResponse:
        refuse_other_task(self._state, model, request.task)
        request = replace(request, is_streamed=streams)
        http[RECORD].note_parameters(request)
        async with aclosing(
            self._metrics.observed(model.generate(request), http[RECORD])
        ) as events:
            sender = ReplySender(http, reply, request.nbytes)
            if not streams:
                return await sender.whole(events)
            return await sender.stream(events, self._state.settings.sse_keep_alive_seconds)


async def echo_of(model: ModelService, request: Request) -> Echo:
    events = [event async for batch in model.generate(request) for event in batch]
    return next(event for event in events if isinstance(event, Echo))


async def count_prompt_tokens(model: ModelService, request: Request) -> int:
    """Returns the number of tokens in a request's prompt."""
    return len((await echo_of(model, replace(request, n=1, max_tokens=0))).tokens)


async def _conversation(
    http: web.Request, model: ModelService, to_request: Callable[[], Request]
) -> Request:
    reads_images = model.stats().reads_images
    return await decoding(http, lambda: within_image_limit(to_request(), reads_images))


async def _edit(
    http: web.Request,
    model: ModelService,
    edits: ContextManagement,
    request: Request,
    tokens: int | None = None,
) -> Edited:
    count, offload = partial(count_prompt_tokens, model), partial(decoding, http)
    return await apply_edits(edits, request, count=count, offload=offload, tokens=tokens)


async def _refuse_unread_documents(
    http: web.Request, model: ModelService, body: ChatBody, request: Request
) -> None:
    """Most templates skip documents, and the model would answer without having seen them."""
    variables = (body.chat_template_kwargs or {}) | {"documents": None}
    bare = replace(body, documents=None, chat_template_kwargs=variables)
    without = await _conversation(http, model, bare.to_request)
    if await count_prompt_tokens(model, request) == await count_prompt_tokens(model, without):
        message = "This model's chat template does not read documents. Put them in a message."
        raise RequestError(message, "documents", "unsupported_parameter")
