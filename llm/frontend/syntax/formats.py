"""How a model marks calls, reasoning and answers. The parser and the grammar both follow these."""

from dataclasses import dataclass

from llm.frontend.request import Tool


@dataclass(frozen=True, kw_only=True)
class ParameterFormat:
    """Arguments that are written key by key, as XML tags or as a Python call, and not as JSON.

    A parameter is: before_first or between, the key, after_key, and then either before_value, a
    literal and after_value, or before_string, text as it is and after_string. A literal is a value
    in JSON's or Python's spelling.
    """

    before_first: str
    between: str
    after_key: str
    before_value: str = ""
    after_value: str = ""
    before_string: str = ""
    after_string: str = ""  # If it is empty, strings are literals too.
    # A string may also stand between these two, as in XML's CDATA.
    string_guard: tuple[str, str] | None = None
    value_quote: str = ""  # A literal that cannot be a string may stand between two of these.
    quote: str = ""  # If set, a literal's strings stand unescaped between two, and keys are bare.

    @property
    def after_one_line(self) -> str:
        """A closer that has a line of its own may instead end a string's first line."""
        return f"{self.after_string[1:]}\n" if self.after_string.startswith("\n") else ""

    @property
    def string_closers(self) -> tuple[str, ...]:
        """The markup at which text without escapes ends."""
        return tuple(filter(None, [self.after_string, self.quote]))

    @property
    def is_typed_by_schema(self) -> bool:
        """Whether the text leaves open if `7` is a number or a string."""
        return bool(self.after_string) and self.before_string == self.before_value


@dataclass(frozen=True)
class ValueKinds:
    """The types that a value may have, and the strings that its schema lists."""

    types: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()

    def __or__(self, other: "ValueKinds") -> "ValueKinds":
        return ValueKinds(self.types | other.types, self.strings | other.strings)


# What a tool's grammar admits for each parameter. None stands for every other key.
ParameterKinds = dict[str | None, ValueKinds]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: start, a name, after_name and arguments; the same after each separator; the end.

    Each tuple lists markup of which the model may write any one.
    """

    starts: tuple[str, ...]
    # Text that opens calls anywhere in an answer. A start with none counts only at the beginning.
    triggers: tuple[str, ...]
    after_name: tuple[str, ...]
    separators: tuple[str, ...]  # Without any, a reply has one call.
    ends: tuple[str, ...]
    parameters: ParameterFormat | None = None  # None stands for a JSON object.
    example: str  # One call, as the template writes it.


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    # The closer ends a message and begins the next, as it may between any two parts of a reply.
    reopens_turn: bool = False


@dataclass(frozen=True)
class AnswerFormat:
    """The markup around an answer's text. A constrained answer gets the first opener."""

    openers: tuple[str, ...] = ("",)
    closer: str = ""  # It runs to the end of the turn, so a model may stop anywhere in it.


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """The markup that one request's reply may hold."""

    reasoning: ReasoningFormat | None = None
    starts_thinking: bool = False  # The prompt has opened the reasoning already.
    answer: AnswerFormat = AnswerFormat()
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    # If false, a reply is either calls or an answer, and a trigger inside an answer is plain text.
    text_before_calls: bool = False
    # The control tokens that stand for their text in this reply. The parser sees no others.
    tokens: tuple[str, ...] = ()


# What a model is asked to write when its template shows no syntax of its own.
TAGGED_JSON = CallFormat(
    starts=('<tool_call>\n{"name": "',),
    triggers=("<tool_call>",),
    after_name=('", "arguments": ',),
    separators=('}\n</tool_call>\n<tool_call>\n{"name": "',),
    ends=("}\n</tool_call>",),
    example='<tool_call>\n{"name": "tool name", "arguments": {"argument name": "value"}}\n'
    "</tool_call>",
)
