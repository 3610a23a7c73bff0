"""The routes of embeddings, reranking and scores."""

from aiohttp import web

from app.http.generation import Generation
from app.http.offload import decoding
from app.wire.decoding import decode_body
from app.wire.pooling.body import UNSUPPORTED
from app.wire.pooling.embeddings import EmbeddingsBody
from app.wire.pooling.rerank import RerankBody
from app.wire.pooling.score import ScoreBody


async def answer_pooled(
    generation: Generation,
    kind: type[EmbeddingsBody | RerankBody | ScoreBody],
    http: web.Request,
    data: bytes,
) -> web.StreamResponse:
    def decode() -> EmbeddingsBody | RerankBody | ScoreBody:
        UNSUPPORTED.refuse(data)
        return decode_body(data, kind)

    body = await decoding(http, decode)
    name, model = generation.model(http, body.model)
    request = await decoding(http, body.to_request)
    return await generation.answer(http, model, request, body.reply(name), streams=False)
