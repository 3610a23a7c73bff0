"""The fields that all formats share. Null means absent; unknown ones are skipped."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from app.wire.constraints import ConstraintFields
from llm.errors import RequestError
from llm.frontend.request import Request, Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 20

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
LogprobCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Meta(max_length=MAX_STOPS)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationBody(ConstraintFields, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Fraction | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: int | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: _Stop | Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _request(self, max_tokens: int | None, **own_fields: Any) -> Request:
        if self.min_tokens and max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(f"min_tokens is above the limit of {max_tokens}.", "min_tokens")
        sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        return Request(
            n=self.n or 1,
            sampling=Sampling(**{name: v for name, v in sampling.items() if v is not None}),
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_tokens=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            constraint=self.constraint(),
            **own_fields,
        )
