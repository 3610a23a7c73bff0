"""The fields that embeddings, reranking and scores share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from app.wire.token_ids import MAX_PROMPTS
from app.wire.unsupported import Unsupported
from llm.errors import RequestError
from llm.frontend.request import MAX_CHARACTERS, Pair, Pooling, RawPrompt, Request

MAX_INPUTS = MAX_PROMPTS
MAX_REPEATED_CHARACTERS = MAX_CHARACTERS  # In the copies of a query beyond the first.

UNSUPPORTED = Unsupported(
    {
        # vLLM's
        "chat_template": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "instruction": ("",),
        "max_tokens_per_query": (0,),
        "messages": (),
        "truncation_side": ("right",),
        # Cohere's, Jina's and Voyage's
        "embedding_type": ("float", ["float"]),
        "embedding_types": (["float"],),
        "input_type": (),
        "late_chunking": (False,),
        "max_chunks_per_doc": (),
        "output_dimension": (),
        "output_dtype": ("float",),
        "rank_fields": (["text"],),
        "task": (),
        # Text Embeddings Inference's and llama.cpp's
        "embd_normalize": (),
        "prompt_name": (),
        "truncation_direction": ("right", "Right"),
        "stream": (False,),
    }
)


class PoolingBody(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=Pooling.WHOLE_CONTEXT)] | None = None
    truncate: bool | None = None  # Text Embeddings Inference's.
    truncation: bool | None = None  # Voyage's.
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] | None = None  # Cohere's.
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older name for it.
    normalized: bool | None = None  # Jina's.
    raw_scores: bool | None = None  # Text Embeddings Inference's, for its opposite.
    cache_salt: str | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def _score_request(
        self, queries: list[str], documents: list[str], *, query_param: str, param: str
    ) -> Request:
        """Takes a query for each document, or one for all. A short body can repeat it often."""
        copies = len(documents) // len(queries)
        query_characters = sum(map(len, queries))
        if (copies - 1) * query_characters > MAX_REPEATED_CHARACTERS:
            raise RequestError(
                f"The query is repeated for each of {copies} texts, and the repeats may total "
                f"{MAX_REPEATED_CHARACTERS} characters. Shorten it, or send fewer texts.",
                query_param,
            )
        pairs = zip(queries * copies, documents, strict=True)
        request = self._request("score", [Pair(query=q, content=d, param=param) for q, d in pairs])
        return replace(request, nbytes=copies * query_characters + sum(map(len, documents)))

    def _request(
        self,
        task: Literal["embed", "score"],
        prompts: list[RawPrompt],
        dimensions: int | None = None,
    ) -> Request:
        truncate_to = self.truncate_prompt_tokens
        if truncate_to is None and (self.truncate or self.truncation or self.max_tokens_per_doc):
            truncate_to = Pooling.WHOLE_CONTEXT
        is_squashed = None if self.raw_scores is None else not self.raw_scores
        asked = (self.use_activation, self.normalize, self.normalized, is_squashed)
        pooling = Pooling(
            task=task,
            truncate_to=truncate_to,
            dimensions=dimensions,
            document_tokens=self.max_tokens_per_doc or None,
            has_activation=next((each for each in asked if each is not None), None),
        )
        return Request(
            prompts=tuple(prompts),
            pooling=pooling,
            cache_scope=self.cache_salt or "",
            priority=self.priority or 0,
        )
