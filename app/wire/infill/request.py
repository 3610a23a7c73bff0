"""Decodes the body of POST /infill."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from app.wire import unsupported
from app.wire.decoding import decode_body
from app.wire.generation_body import Count, GenerationBody, Positive, TokenLimit
from llm.frontend.request import Infill, Request, SourceFile

MAX_FILES = 1024
MAX_RESPONSE_FIELDS = 64
# llama.cpp's `infill` sampler drops the unlikely tokens, much as this does.
_INFILL_MIN_P = 0.3
_Sampler = Literal["top_k", "top_p", "min_p", "temperature", "penalties", "infill"]
_UNSUPPORTED = unsupported.Unsupported(
    {name: neutral for name, neutral in unsupported.NOT_IN_COMPLETIONS.items() if name != "n_cmpl"}
    | {"return_tokens": (False,), "suffix": ("",)}
    | {"echo": (False,), "logprobs": (False,), "prompt_logprobs": ()}
)


class _File(Struct):
    text: str
    filename: str | None = None


class InfillBody(GenerationBody, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_File], Meta(max_length=MAX_FILES)] | None = None
    prompt: str | None = None  # The current line up to the cursor, which follows the prefix.
    max_tokens: TokenLimit | None = None
    n_cmpl: Positive | None = None
    n_indent: Count | None = None
    t_max_predict_ms: float | None = None
    samplers: list[_Sampler] | None = None
    response_fields: Annotated[list[str], Meta(max_length=MAX_RESPONSE_FIELDS)] | None = None

    @property
    def only_caches(self) -> bool:
        """Editors ask for no tokens to have their files cached, so the model must still run."""
        return (self.max_tokens if self.n_predict is None else self.n_predict) == 0

    def to_request(self) -> Request:
        prompt = Infill(
            prefix=self.input_prefix + (self.prompt or ""),
            suffix=self.input_suffix,
            files=tuple(SourceFile(f.filename or "file", f.text) for f in self.input_extra or ()),
            truncates=True,
            param="input_suffix",
        )
        request = self._request(self.max_tokens, prompts=(prompt,))
        sampling = request.sampling
        if "infill" in (self.samplers or ()) and sampling.min_p is None:
            sampling = replace(sampling, min_p=_INFILL_MIN_P)
        max_tokens = 1 if self.only_caches else request.max_tokens
        n = self.n_cmpl or request.n
        return replace(request, max_tokens=max_tokens, n=n, sampling=sampling)


def decode_infill(data: bytes) -> InfillBody:
    body = decode_body(data, InfillBody)
    _UNSUPPORTED.refuse(data)
    return body
