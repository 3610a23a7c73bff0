"""The one request that every wire format decodes into."""

from typing import Any

from msgspec import Struct


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class Sampling(Struct, frozen=True, kw_only=True):
    """None stands for the model's own default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] = {}


class Request(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    template_variables: dict[str, Any] = {}
    chat_template: str | None = None
