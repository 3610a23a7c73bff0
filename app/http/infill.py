"""The route of llama.cpp's /infill."""

from aiohttp import web

from app.http.generation import Generation
from app.wire.infill.reply import InfillReply
from app.wire.infill.request import decode_infill


async def infill(generation: Generation, http: web.Request, data: bytes) -> web.StreamResponse:
    body = decode_infill(data)
    name, model = generation.model(http, body.model)
    request = body.to_request()
    reply = InfillReply(name, request, body, model.stats().max_model_len)
    return await generation.answer(http, model, request, reply, bool(body.stream))
