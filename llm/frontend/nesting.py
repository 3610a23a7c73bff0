"""Walks the JSON that users send, within a limit of depth."""

from typing import Any

from llm.errors import RequestError

MAX_NESTING = 64


def json_keys(value: Any, param: str) -> list[str]:
    """Returns every key, at any depth. Refuses a value that is nested too deep."""
    keys: list[str] = []
    level = [value]
    for _ in range(MAX_NESTING + 1):
        objects = [item for item in level if isinstance(item, dict)]
        keys += (key for item in objects for key in item)
        lists = [item for item in level if isinstance(item, list)]
        level = [child for item in (*lists, *map(dict.values, objects)) for child in item]
        if not level:
            return keys
    raise RequestError(f"JSON is nested more than {MAX_NESTING} levels deep.", param)
