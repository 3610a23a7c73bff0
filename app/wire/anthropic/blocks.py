"""The content blocks of Anthropic's API, and the text that each gives the model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from app.wire.anthropic.tools import ToolChange, WireTool
from app.wire.messages import Joined, Part, join_parts, join_result, join_with_images, needed
from llm.errors import RequestError

_Join = Callable[[str | Sequence[Part], str], str]


class _Source(Struct):
    type: str
    data: str | None = None
    url: Any = None
    content: str | list[Part] | None = None


class Content(Part):
    """A block that may stand in a user's message or in a tool's result."""

    source: str | _Source | None = None  # A search result's is its address.
    title: str | None = None
    context: str | None = None
    # A hosted tool's result has an object here.
    content: str | Sequence[Part] | dict[str, Any] | None = None
    tool_name: str | None = None

    @property
    def is_text(self) -> bool:
        if self.type == "document" and isinstance(self.source, _Source):
            return self.source.type in ("text", "content")
        return self.type in ("document", "search_result") or super().is_text

    def _url(self) -> object:
        match self.source:
            case _Source("base64", str(data)):
                return f"data:;base64,{data}"  # A file's own first bytes tell its type.
            case _Source("url", url=url):
                return url
        return super()._url()

    def read(self, param: str) -> str:
        if self.type == "document":
            return self._document(param, join_parts)
        if self.type == "search_result":
            return self._search_result(param)
        return super().read(param)

    def read_in_result(self, param: str) -> str:
        if self.type == "tool_reference":
            return f"The tool {needed(self.tool_name, f'{param}.tool_name')} can now be called."
        if self.type == "document" and self.is_text:
            return self._document(param, join_result)
        return super().read_in_result(param)

    def _document(self, param: str, join: _Join) -> str:
        param = f"{param}.source"
        match self.source:
            case _Source("text", data):
                text = needed(data, f"{param}.data")
            case _Source("content", content=content):
                text = join(needed(content, f"{param}.content"), f"{param}.content")
            case _:
                message = "This model reads text only: a document's source must be text or content."
                raise RequestError(message, param)
        return _labelled("document", {"Title": self.title, "Context": self.context}, text)

    def _search_result(self, param: str) -> str:
        if isinstance(self.content, dict) or isinstance(self.source, _Source):
            raise RequestError("A search result has a string source and a list of texts.", param)
        text = join_parts(needed(self.content, f"{param}.content"), f"{param}.content")
        return _labelled("search_result", {"Title": self.title, "Source": self.source}, text)


class _ChangedTool(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: WireTool | None = None


class Block(Content):
    """A block of a message."""

    content: str | Sequence[Content] | dict[str, Any] | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: _ChangedTool | None = None

    @property
    def is_shown(self) -> bool:
        """A hosted tool's calls and results are not, or the model would try to call it too."""
        unseen = ("tool_addition", "tool_removal", "mcp_tool_listing", "fallback")
        return self.type not in unseen and not self.type.endswith(("_tool_use", "_tool_result"))

    def result(self, param: str) -> Joined:
        if isinstance(self.content, dict):
            raise RequestError("A tool's result is text, or a list of blocks.", f"{param}.content")
        joined = join_with_images(self.content or "", f"{param}.content", is_result=True)
        # Templates have no field for a failure.
        return joined.after("Error: ") if self.is_error or self.status == "failed" else joined

    def tool_changes(self, param: str) -> Iterator[ToolChange]:
        if self.type == "tool_result" and isinstance(self.content, list):
            for index, part in enumerate(self.content):
                if part.type == "tool_reference":
                    place = f"{param}.content[{index}].tool_name"
                    yield ToolChange("load", needed(part.tool_name, place), place)
        elif self.type in ("tool_addition", "tool_removal"):
            tool = needed(self.tool, f"{param}.tool")
            place = f"{param}.tool.{'name' if tool.type == 'tool_reference' else 'definition'}"
            given = tool.name if tool.type == "tool_reference" else tool.definition
            action: Literal["add", "remove"] = "add" if self.type == "tool_addition" else "remove"
            yield ToolChange(action, needed(given, place), place)


def _labelled(tag: str, labels: dict[str, str | None], text: str) -> str:
    lines = [f"{label}: {value}" for label, value in labels.items() if value]
    return "\n".join([f"<{tag}>", *lines, text, f"</{tag}>"])
