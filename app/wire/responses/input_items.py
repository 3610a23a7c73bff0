"""Lists a stored response's input, a page at a time."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from app.wire.decoding import decode_body
from app.wire.reply import Json
from app.wire.responses.items import Item
from app.wire.responses.tools import echo_tools
from llm.errors import RequestError
from llm.frontend.request import Image, Message

MAX_PAGE_SIZE = 100


class _Query(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 20
    order: Literal["asc", "desc"] = "desc"


def page_of(items: list[Item], given: Mapping[str, str]) -> Json:
    query = decode_body(msgspec.json.encode(dict(given)), _Query)
    if query.order == "desc":
        items = items[::-1]
    if query.after is not None:
        ids = [item.id for item in items]
        if query.after not in ids:
            raise RequestError(f"This response has no input item {query.after[:100]!r}.", "after")
        items = items[ids.index(query.after) + 1 :]
    page = items[: query.limit]
    return {
        "object": "list",
        "data": list(map(_listed, page)),
        "first_id": page[0].id if page else "",
        "last_id": page[-1].id if page else "",
        "has_more": len(items) > len(page),
    }


def _listed(item: Item) -> Json:
    """Writes a checked item in full: the API lets a client leave out more than it may return."""
    listed: Json = msgspec.to_builtins(item) | {"status": "completed"}
    if listed.pop("checked_images", None):
        field = "content" if item.type == "message" else "output"
        pieces = Message("user", listed[field], images=item.checked_images).pieces()
        listed[field] = list(map(_listed_part, pieces))
    match item.type:
        case "message" if item.checked_images:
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


def _listed_part(piece: str | Image) -> Json:
    if isinstance(piece, str):
        return {"type": "input_text", "text": piece}
    detail = "low" if piece.is_low_detail else "auto"
    return {"type": "input_image", "image_url": piece.url, "detail": detail}
