"""The route of llama.cpp's /infill."""

from functools import partial

from aiohttp import web

from app.http.generation import Generation
from app.http.offload import decoding
from app.wire.infill.reply import InfillReply
from app.wire.infill.request import decode_infill


async def infill(generation: Generation, http: web.Request, data: bytes) -> web.StreamResponse:
    body = await decoding(http, partial(decode_infill, data))
    name, model = generation.model(http, body.model)
    request = await decoding(http, body.to_request)
    reply = InfillReply(name, request, body, model.stats().max_model_len)
    return await generation.answer(http, model, request, reply, bool(body.stream))
