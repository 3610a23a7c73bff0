"""The body and the reply of POST /v1/score."""

import time
from typing import Annotated

from msgspec import Meta

from app.wire.pooling.body import MAX_INPUTS, PoolingBody
from app.wire.pooling.reply import PoolingReply, floats_in
from app.wire.reply import Json, ReplyName
from llm.errors import RequestError
from llm.frontend.request import Request

_Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)] | None


class ScoreBody(PoolingBody, kw_only=True):
    """vLLM has had several names for each side of the pairs."""

    text_1: _Texts = None
    data_1: _Texts = None
    queries: _Texts = None
    text_2: _Texts = None
    data_2: _Texts = None
    documents: _Texts = None
    items: _Texts = None

    def to_request(self) -> Request:
        first, queries = self._side("text_1", "data_1", "queries")
        second, documents = self._side("text_2", "data_2", "documents", "items")
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"{first} must have one text, or as many as {second}.", first)
        return self._score_request(queries, documents, query_param=first, param=second)

    def reply(self, name: ReplyName) -> PoolingReply:
        return _ScoreReply(name)

    def _side(self, *names: str) -> tuple[str, list[str]]:
        """Returns the one of these fields that is given, and its texts."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(f"Give exactly one of {', '.join(names)}.", (given or names)[0])
        texts = getattr(self, given[0])
        return given[0], [texts] if isinstance(texts, str) else texts


class _ScoreReply(PoolingReply):
    def _item(self, index: int, pooled: bytes) -> Json:
        return {"object": "score", "index": index, "score": floats_in(pooled)[0]}

    def _body(self, items: list[Json]) -> Json:
        head = {"id": f"score-{self._name.request_id}", "created": int(time.time())}
        return head | {"object": "list", "data": items}
