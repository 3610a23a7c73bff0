"""Describes the served models, in OpenAI's shape and in Anthropic's."""

import time
from datetime import UTC, datetime

from aiohttp import web

from app.http.errors import ApiError, json_response
from app.http.status import find_model
from app.state import ServerState
from app.wire.reply import Json
from pool.settings import ANY_NAME

_MOST_IN_A_PAGE = 1000


class ModelList:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._created = int(time.time())

    async def all(self, http: web.Request) -> web.Response:
        names = [name for name in self._state.catalog.own_names if name != ANY_NAME]
        names += self._state.adapter_bases
        paging: Json = {}
        if _is_anthropic(http):
            names, paging = _page(names, http)
        data = [self._description(name, http) for name in names]
        return json_response({"object": "list", "data": data} | paging)

    async def one(self, http: web.Request) -> web.Response:
        return json_response(self._description(http.match_info["name"], http))

    def _description(self, name: str, http: web.Request) -> Json:
        own_name, model = find_model(self._state, name)
        stats = model.stats()
        context = stats.max_model_len
        description: Json = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "hotslot",
            "max_model_len": context,
        }
        if stats.task != "generate":
            description["task"] = stats.task
        if stats.reads_images:
            description["reads_images"] = True
        if base := self._state.adapter_bases.get(name):
            description["parent"] = base
        elif name != own_name:
            description["alias_of"] = own_name
        if not _is_anthropic(http):
            return description
        return description | {
            "type": "model",
            "display_name": own_name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }


def _is_anthropic(http: web.Request) -> bool:
    return "anthropic-version" in http.headers


def _page(names: list[str], http: web.Request) -> tuple[list[str], Json]:
    """Returns the page that the query asks for, and the fields that lead to the next one."""
    text = http.query.get("limit", str(_MOST_IN_A_PAGE))
    if not (text.isdecimal() and len(text) <= 4 and 1 <= (limit := int(text)) <= _MOST_IN_A_PAGE):
        raise ApiError(400, f"limit must be a number from 1 to {_MOST_IN_A_PAGE}.", "limit")
    after, before = (_position(names, http, cursor) for cursor in ("after_id", "before_id"))
    stages = [stage for key, stage in http.query.items() if key.startswith("lifecycle")]
    if stages and "active" not in ",".join(stages):
        names = []
    names = names[0 if after is None else after + 1 : before]
    page = names[:limit] if before is None else names[-limit:]
    first, last = (page[0], page[-1]) if page else (None, None)
    return page, {"has_more": len(names) > limit, "first_id": first, "last_id": last}


def _position(names: list[str], http: web.Request, cursor: str) -> int | None:
    if not (name := http.query.get(cursor)):
        return None
    if name not in names:
        raise ApiError(400, f"{cursor} is not the id of a listed model.", cursor)
    return names.index(name)
