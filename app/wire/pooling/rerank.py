"""The body and the reply of POST /v1/rerank."""

from typing import Annotated

from msgspec import Meta, Struct

from app.wire.pooling.body import MAX_INPUTS, PoolingBody
from app.wire.pooling.reply import PoolingReply, floats_in
from app.wire.reply import Json, ReplyName
from llm.errors import RequestError
from llm.frontend.request import Request


class _Document(Struct):
    text: str


_Documents = Annotated[list[str | _Document], Meta(min_length=1, max_length=MAX_INPUTS)]
_Count = Annotated[int, Meta(ge=0)]


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: _Documents | None = None
    texts: _Documents | None = None  # Text Embeddings Inference's name for them.
    top_n: _Count | None = None
    top_k: _Count | None = None  # Voyage's name for it.
    return_documents: bool | None = None

    def to_request(self) -> Request:
        param = "documents" if self.documents else "texts"
        return self._score_request([self.query], self._texts(), query_param="query", param=param)

    def reply(self, name: ReplyName) -> PoolingReply:
        texts = None if self.return_documents is False else self._texts()
        return _RerankReply(name, texts, self.top_n or self.top_k or None)

    def _texts(self) -> list[str]:
        if not (documents := self.documents or self.texts) or (self.documents and self.texts):
            raise RequestError("Give either documents or texts.", "documents")
        return [each if isinstance(each, str) else each.text for each in documents]


class _RerankReply(PoolingReply):
    repeats = True  # It sends the documents back.

    def __init__(self, name: ReplyName, texts: list[str] | None, count: int | None) -> None:
        super().__init__(name)
        self._texts = texts
        self._count = count

    def _item(self, index: int, pooled: bytes) -> Json:
        item = {"index": index, "relevance_score": floats_in(pooled)[0]}
        return item | {"document": {"text": self._texts[index]}} if self._texts else item

    def _body(self, items: list[Json]) -> Json:
        ranked = sorted(items, key=lambda item: -item["relevance_score"])
        return {"id": f"rerank-{self._name.request_id}", "results": ranked[: self._count]}
