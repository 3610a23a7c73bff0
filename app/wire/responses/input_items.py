"""Lists a stored response's input, a page at a time."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict

from app.wire.decoding import decode_body, decode_value
from app.wire.encoding import encode_given
from app.wire.reply import Json
from app.wire.responses.items import Item
from app.wire.responses.tools import echo_tools
from llm.errors import RequestError

MAX_PAGE_SIZE = 100


class _Query(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Named(Struct):
    id: str


def page_of(items: Sequence[bytes], given: Mapping[str, str]) -> Json:
    """Takes the items as they are stored, and builds only those of the page."""
    query = decode_body(msgspec.json.encode(dict(given)), _Query)
    if query.order == "desc":
        items = items[::-1]
    if query.after is not None:
        ids = [decode_value(item, _Named).id for item in items]
        if query.after not in ids:
            raise RequestError(f"This response has no input item {query.after[:100]!r}.", "after")
        items = items[ids.index(query.after) + 1 :]
    # One item at a time, since each may have the values of a whole request.
    page = [
        Raw(encode_given(_listed(decode_value(i, Item)), "input")) for i in items[: query.limit]
    ]
    return {
        "object": "list",
        "data": page,
        "first_id": decode_value(items[0], _Named).id if page else "",
        "last_id": decode_value(items[len(page) - 1], _Named).id if page else "",
        "has_more": len(items) > len(page),
    }


def _listed(item: Item) -> Json:
    """Writes a checked item in full: the API lets a client leave out more than it may return."""
    listed = {name: value for name, value in asdict(item).items() if value is not None}
    listed["status"] = "completed"
    match item.type:
        case "message" if isinstance(item.content, list):
            return listed
        case "message" if item.role == "assistant":
            part = {"type": "output_text", "text": item.content, "annotations": []}
            return listed | {"content": [part]}
        case "message":
            return listed | {"content": [{"type": "input_text", "text": item.content}]}
        case "reasoning":
            thought = {"type": "reasoning_text", "text": item.content}
            return listed | {"summary": [], "content": [thought]}
        case "additional_tools":
            tools = echo_tools(item.tools or [])
            return {"type": item.type, "id": item.id, "role": "developer", "tools": tools}
        case "tool_search_call":
            return {"execution": "client", "arguments": {}} | listed
        case "tool_search_output":
            return {"execution": "client"} | listed | {"tools": echo_tools(item.tools or [])}
    return {"call_id": ""} | listed
