"""Decodes the body of POST /v1/responses."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from app.wire import unsupported
from app.wire.constraints import ANY_OBJECT
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort
from app.wire.decoding import decode_body
from app.wire.encoding import encode_given
from app.wire.generation_body import LogprobCount, Positive
from app.wire.messages import needed
from app.wire.reply import Json
from app.wire.responses.items import Item, as_turns, read_items
from app.wire.responses.store import Recall, Shelf
from app.wire.responses.tools import Toolbox, ToolChoice, WireTools, echo_tools
from llm.errors import RequestError
from llm.frontend.request import Chat, Constraint, Message, Request, ToolUse

_UNSUPPORTED = unsupported.Unsupported(
    unsupported.NOT_IN_RESPONSES
    | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "max_tokens": (),
        "messages": (),
        "prompt": (),
    }
)
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give detailed answers."}


class Context(NamedTuple):
    """All that the model is given: the stored and the new items, and the tools of both."""

    items: list[Item]
    params: list[str]  # The field that brought each item.
    toolbox: Toolbox
    stored_bytes: int


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def echo(self) -> "_Format":
        if self.type == "json_schema":
            return msgspec.structs.replace(self, name=self.name or "reply")
        return _Format(self.type)


class _Text(Struct):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    type: str | None = None  # Of a format that is one level too high.


class _Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(ConversationBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: _Metadata | None = None
    max_output_tokens: Positive | None = None
    tools: WireTools | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None
    truncation: Literal["auto", "disabled"] | None = None

    def stored_ids(self) -> Iterator[str]:
        """Yields the ids of the responses and the items that it reads from the store."""
        if self.previous_response_id:
            yield self.previous_response_id
        for item in self.input if isinstance(self.input, list) else ():
            if item.id and item.kind == "item_reference":
                yield item.id

    def context(self, shelf: Shelf, reads_images: bool) -> Context:
        recall = Recall(shelf)
        before = recall.conversation(self.previous_response_id) if self.previous_response_id else []
        given = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        placed = [(item, "previous_response_id") for item in before]
        placed += read_items(given or [], recall.item, reads_images)
        brought = [(item.tools, f"{param}.tools") for item, param in placed if item.tools]
        toolbox = Toolbox([(self.tools or [], "tools"), *brought])
        return Context(
            items=[item for item, _ in placed],
            params=[param for _, param in placed],
            toolbox=toolbox,
            stored_bytes=recall.nbytes,
        )

    def to_request(self, context: Context) -> Request:
        if self.text and self.text.type not in (None, "text"):
            raise RequestError("A format goes in text.format.", "text.type")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        chat = Chat(
            messages=self._messages(context),
            tools=context.toolbox.functions(),
            param="input",
            truncates=self.truncation == "auto",
        )
        return self._chat_request(
            chat,
            self._tool_use(context.toolbox),
            self.max_output_tokens,
            self.reasoning.effort if self.reasoning else None,
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
        )

    def echo(self) -> Json:
        """Returns the request's fields that a response repeats."""
        repeated = ("instructions", "previous_response_id", "max_output_tokens", "top_logprobs")
        choice = self.tool_choice or "auto"
        return {name: getattr(self, name) for name in (*repeated, "temperature", "top_p")} | {
            "metadata": self.metadata or {},
            "tools": echo_tools(self.tools or []),
            "tool_choice": choice
            if isinstance(choice, str)
            else _given(choice.echo(), "tool_choice"),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": _given(
                {"format": self._format().echo(), "verbosity": self._verbosity()}, "text"
            ),
            "reasoning": self.reasoning or _Reasoning(),
            "truncation": self.truncation or "disabled",
        }

    def _messages(self, context: Context) -> tuple[Message, ...]:
        """Instructions are no item, so they are not passed on to later turns."""
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += as_turns(zip(context.items, context.params, strict=True), context.toolbox)
        if not messages:
            raise RequestError("Give some input.", "input")
        if not (style := _VERBOSITY_INSTRUCTIONS.get(self._verbosity())):
            return tuple(messages)
        first, *rest = messages
        if first.role in ("system", "developer"):
            return (msgspec.structs.replace(first, content=f"{first.content}\n\n{style}"), *rest)
        return (Message("system", style), *messages)

    def _verbosity(self) -> str:
        return (self.text.verbosity if self.text else None) or "medium"

    def _tool_use(self, toolbox: Toolbox) -> ToolUse:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse(choice, None, parallel)
        return toolbox.use(choice, parallel)

    def _format(self) -> _Format:
        return (self.text.format if self.text else None) or _Format("text")

    def _own_constraints(self) -> list[Constraint]:
        match given := self._format():
            case _Format("json_object"):
                return [Constraint("json", given.schema or ANY_OBJECT, "text.format")]
            case _Format("json_schema"):
                schema = needed(given.schema, "text.format.schema")
                return [Constraint("json", schema, "text.format", is_strict=bool(given.strict))]
        return []


def _given(value: object, param: str) -> Raw:
    return Raw(encode_given(value, param))


def decode_responses(data: bytes) -> ResponsesBody:
    body = decode_body(data, ResponsesBody)
    _UNSUPPORTED.refuse(data)
    return body
