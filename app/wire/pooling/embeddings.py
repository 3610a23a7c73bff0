"""The body and the reply of POST /v1/embeddings."""

from typing import Annotated, Literal

from msgspec import Meta

from app.wire.encoding import encoded
from app.wire.pooling.body import MAX_INPUTS, PoolingBody
from app.wire.pooling.reply import PoolingReply, floats_in
from app.wire.reply import Json, ReplyName
from app.wire.token_ids import Prompts, prompt_contents
from app.wire.unsupported import refusal
from llm.errors import RequestError
from llm.frontend.request import RawPrompt, Request


class EmbeddingsBody(PoolingBody, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    add_special_tokens: bool | None = None

    def to_request(self) -> Request:
        if len(contents := prompt_contents(self.input, "input")) > MAX_INPUTS:
            raise RequestError(f"A request may have at most {MAX_INPUTS} inputs.", "input")
        if self.max_tokens_per_doc:
            raise refusal("max_tokens_per_doc", (0,))
        adds_special = self.add_special_tokens is not False
        prompts = [RawPrompt(each, adds_special, "input") for each in contents]
        return self._request("embed", prompts, self.dimensions)

    def reply(self, name: ReplyName) -> PoolingReply:
        return _EmbeddingsReply(name, self.encoding_format == "base64")


class _EmbeddingsReply(PoolingReply):
    def __init__(self, name: ReplyName, is_base64: bool) -> None:
        super().__init__(name)
        self._is_base64 = is_base64

    def _item(self, index: int, pooled: bytes) -> Json:
        # msgspec writes bytes as base64.
        embedding = encoded(pooled if self._is_base64 else floats_in(pooled))
        return {"object": "embedding", "index": index, "embedding": embedding}

    def _body(self, items: list[Json]) -> Json:
        return {"object": "list", "data": items}
