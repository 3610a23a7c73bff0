"""The one request that every wire format decodes into."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from msgspec import Struct

MAX_CHARACTERS = 8 << 20  # In one prompt.
MAX_GRAMMAR_BYTES = 1 << 20  # Of the schemas and the grammar together.
INSTRUCTION_ROLES = ("system", "developer")
TOOL_NAME = "[A-Za-z0-9_.:/-]{1,256}"
UNREAD_NOTE = "[The tool returned {kind} content here, which this model cannot read.]"
UNREAD_IMAGE = UNREAD_NOTE.format(kind="image")

Task = Literal["generate", "embed", "score"]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str


class Image(Struct, frozen=True, kw_only=True):
    url: str  # A data URL, or one that the server fetches.
    file: bytes | None = None  # Once it has been fetched, or taken from its URL.
    fault: str = ""  # Why it could not be fetched.
    is_low_detail: bool = False
    offset: int = 0  # Where it stands in its message's content.
    # Its place and its type in the request's body, for error messages.
    param: str = "messages"
    part_type: str = "image"


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None
    images: tuple[Image, ...] = ()  # Only in a user's message or a tool's result.

    def pieces(self) -> Iterator[str | Image]:
        """Its images, and the texts around them that are not empty."""
        start = 0
        for image in self.images:
            yield from filter(None, (self.content[start : image.offset], image))
            start = image.offset
        yield from filter(None, [self.content[start:]])


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Chat(Struct, frozen=True, tag=True):
    """A prompt that the model's template renders."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    ending: Literal["new_reply", "continue", "none"] = "new_reply"
    template_variables: dict[str, Any] = {}
    template: str | None = None
    param: str = "messages"
    truncates: bool = False  # The oldest turns are dropped if the chat does not fit.

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]


class RawPrompt(Struct, frozen=True, tag=True):
    """Text or token ids that reach the model as they are, control tokens included."""

    content: str | tuple[int, ...]
    add_special_tokens: bool = True
    param: str = "prompt"


class Pair(RawPrompt, frozen=True, tag=True, kw_only=True):
    """A query, and the text that a cross-encoder scores against it."""

    query: str


class SourceFile(Struct, frozen=True):
    name: str
    text: str


class Infill(Struct, frozen=True, tag=True, kw_only=True):
    """Code with a gap between `prefix` and `suffix`, which the reply fills."""

    prefix: str
    suffix: str
    files: tuple[SourceFile, ...] = ()  # Other code that may help, oldest first.
    add_special_tokens: bool = True
    truncates: bool = False  # If it does not fit, files go, and then the code far from the gap.
    param: str = "suffix"


Prompt = Chat | RawPrompt | Infill


class Constraint(Struct, frozen=True):
    """What the answer must match. `param` is the field that asked for it."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str
    is_strict: bool = False  # If so, a schema that the grammar cannot enforce in full is refused.


class ToolUse(Struct, frozen=True):
    mode: Literal["none", "auto", "required"] = "auto"
    only: tuple[str, ...] | None = None  # None allows every tool of the chat.
    parallel: bool = True


class Sampling(Struct, frozen=True, kw_only=True):
    """The sampling parameters. None stands for the model's own default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] = {}


class Pooling(Struct, frozen=True, kw_only=True):
    """Asks for an embedding or a score of each prompt, in place of a reply."""

    WHOLE_CONTEXT: ClassVar[int] = -1

    task: Literal["embed", "score"]
    truncate_to: int | None = None  # In tokens. Without it, a prompt that is too long is refused.
    document_tokens: int | None = None  # The second text of a pair is cut to this many.
    dimensions: int | None = None
    # Whether an embedding gets a length of 1, or a score a sigmoid. None is the model's own way.
    has_activation: bool | None = None


class Request(Struct, frozen=True, kw_only=True):
    """Asks for `n` choices for each prompt, numbered prompt after prompt."""

    prompts: tuple[Prompt, ...]
    adapter: str = ""  # The name of one of the model's LoRA adapters, if it is to be used.
    pooling: Pooling | None = None
    n: int = 1
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # 0, without prompt logprobs, only tokenizes.
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    ignore_eos: bool = False
    shows_special_tokens: bool = False
    constraint: Constraint | None = None
    tool_use: ToolUse = ToolUse()
    reasoning_budget: int | None = None  # In tokens; 0 turns thinking off.
    echo: bool = False
    cache_scope: str = ""  # Only requests of one scope share cached prefixes.
    tenant: str = ""  # Whose it is. Tenants get equal shares of a busy server.
    priority: int = 0  # Among its tenant's requests, a lower number goes first.
    nbytes: int = 0  # About how large it is, so that small requests can pass large ones.
    is_streamed: bool = False  # A request that is not streamed may be retried from its start.
    fallback_seed: int | None = None  # Used if there is no seed, so that a retry samples the same.
    # How many of the likeliest tokens to list beside each token's own logprob.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def images(self) -> list[Image]:
        return [image for each in self.prompts if isinstance(each, Chat) for image in each.images]

    @property
    def task(self) -> Task | None:
        """None if it only tokenizes, which any model can do."""
        if self.pooling:
            return self.pooling.task
        return None if self.max_tokens == 0 and self.prompt_logprobs is None else "generate"
