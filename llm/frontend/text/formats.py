"""How models mark tool calls and reasoning. The parser and the grammar both follow from these."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are: opener, optional space, start, the calls with separators, end.

    A call is: before_name, the name, after_name, a JSON object, after_arguments.
    """

    name: str
    opener: str  # If it is empty, a call can come only at the very start of a reply.
    start: str = ""
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = None  # None allows only one call in a reply.
    end: str = ""
    preamble: str = ""  # A special token that the model may put first.
    id_length: int | None = None  # The length that the template demands of a call's id.

    def head(self, name: str) -> str:
        return f"{self.before_name}{name}{self.after_name}"


TAGGED_JSON = ToolFormat(
    name="<tool_call> JSON",
    opener="<tool_call>",
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
TOOL_FORMATS = (
    TAGGED_JSON,
    ToolFormat(
        name="Mistral list", opener="[TOOL_CALLS]", start="[", separator=", ", end="]", id_length=9
    ),
    ToolFormat(
        name="Mistral",
        opener="[TOOL_CALLS]",
        before_name="",
        after_name="[ARGS]",
        after_arguments="",
        separator="[TOOL_CALLS]",
        id_length=9,
    ),
    ToolFormat(
        name="Llama 3", opener="", after_name='", "parameters": ', preamble="<|python_tag|>"
    ),
)


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str


SPACE_BEFORE_THOUGHT = r"[ \n]{0,4}"
REASONING_FORMATS = (ReasoningFormat("<think>", "</think>"), ReasoningFormat("[THINK]", "[/THINK]"))


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """The markup that one request's reply may hold."""

    reasoning: ReasoningFormat | None = None
    starts_thinking: bool = False  # The prompt has opened the reasoning already.
    calls: ToolFormat | None = None
    tool_names: tuple[str, ...] = ()
    must_call: bool = False
    # If false, a reply is either calls or an answer, and an opener inside an answer is plain text.
    text_before_calls: bool = False

    @property
    def markers(self) -> list[str]:
        """The strings that the parser must see, even where they are special tokens."""
        markers = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return [*markers, self.calls.opener, self.calls.after_name] if self.calls else markers
