"""Decodes the body of POST /v1/chat/completions. Null means absent; unknown fields are skipped."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app.wire.decoding import decode_body
from app.wire.unsupported import refuse_unsupported
from llm.errors import RequestError
from llm.request import Message, Request, Sampling, ToolCall

MAX_MESSAGES = 20_000
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

Fraction = Annotated[float, Meta(ge=0, le=1)]
TokenLimit = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def read(self, param: str) -> str:
        if self.type not in ("text", "refusal"):
            raise RequestError(f"This model reads text only, not {self.type[:40]!r} parts.", param)
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise RequestError(f"A {self.type} part needs its '{self.type}' field.", param)
        return text


class _Function(Struct):
    name: str
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None

    def to_message(self, param: str) -> Message:
        content = self.content
        if isinstance(content, list):
            parts = (part.read(f"{param}.content[{i}]") for i, part in enumerate(content))
            content = "\n".join(parts)
        if content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message needs content.", f"{param}.content")
        calls = self.tool_calls or ([_ToolCall(self.function_call)] if self.function_call else [])
        return Message(
            self.role,
            content or self.refusal or "",
            self.name,
            tuple(ToolCall(c.id or "", c.function.name, c.function.arguments or "") for c in calls),
            self.tool_call_id,
        )


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatBody(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def to_request(self) -> Request:
        return Request(
            messages=tuple(m.to_message(f"messages[{i}]") for i, m in enumerate(self.messages)),
            sampling=Sampling(
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                min_p=self.min_p,
                seed=self.seed,
                logit_bias=self.logit_bias or {},
            ),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            ignore_eos=bool(self.ignore_eos),
            template_variables=self.chat_template_kwargs or {},
            chat_template=self.chat_template,
        )


def decode_chat(data: bytes) -> ChatBody:
    body = decode_body(data, ChatBody)
    refuse_unsupported(data)
    return body
