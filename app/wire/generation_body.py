"""The fields that all formats share. Null means absent; unknown ones are skipped."""

import hashlib
from typing import Annotated, Any

from msgspec import Meta, Struct

from app.wire import unsupported
from app.wire.constraints import ConstraintFields
from llm.errors import RequestError
from llm.frontend.request import Constraint, Request, Sampling
from llm.step import MAX_TOP_LOGPROBS

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
_LONGEST_PLAIN_SALT = 1024
NO_LIMIT = -1  # llama.cpp's value for a token limit that is off.

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
TokenLimit = Annotated[int, Meta(ge=NO_LIMIT)]
LogprobCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
# Larger keys could be chosen to share one hash, which makes building a dict quadratic.
_TokenId = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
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
    repetition_penalty: _RepetitionPenalty | None = None
    seed: int | None = None
    logit_bias: dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: _Stop | Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    # llama.cpp's
    n_predict: TokenLimit | None = None
    repeat_penalty: _RepetitionPenalty | None = None
    repeat_last_n: int | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _request(self, max_tokens: int | None, **own_fields: Any) -> Request:
        if self.n_predict is not None:
            max_tokens = self.n_predict
        if max_tokens == NO_LIMIT:
            max_tokens = None
        if self.min_tokens and max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(f"min_tokens is above the limit of {max_tokens}.", "min_tokens")
        return Request(
            n=self.n or 1,
            sampling=self._sampling(),
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_tokens=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            shows_special_tokens=self.skip_special_tokens is False,
            constraint=self.constraint(),
            cache_scope=_shortened(self.cache_salt or ""),
            priority=self.priority or 0,
            **own_fields,
        )

    def _own_constraints(self) -> list[Constraint]:
        return [
            Constraint("grammar", self.grammar or None, "grammar"),
            Constraint("json", self.json_schema, "json_schema"),
        ]

    def _sampling(self) -> Sampling:
        fields = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        penalty = fields["repetition_penalty"] = self.repetition_penalty or self.repeat_penalty
        if self.repeat_penalty not in (None, penalty):
            message = "repeat_penalty and repetition_penalty differ; give one."
            raise RequestError(message, "repeat_penalty")
        if self.repeat_penalty not in (None, 1) and self.repeat_last_n not in (None, NO_LIMIT):
            raise unsupported.refusal("repeat_last_n", (NO_LIMIT,))  # Penalties have no window.
        return Sampling(**{name: value for name, value in fields.items() if value is not None})


def _shortened(salt: str) -> str:
    """Digests a long salt once, since each choice hashes its own copy."""
    return salt if len(salt) <= _LONGEST_PLAIN_SALT else hashlib.sha256(salt.encode()).hexdigest()
