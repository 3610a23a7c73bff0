"""Walks the JSON that users send, within a limit of depth, and counts its values."""

from typing import Any

from llm.errors import RequestError

MAX_NESTING = 64
_SLICE_CHARACTERS = 1 << 16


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


def count_values(text: str) -> int:
    """Counts the values in a JSON text without building them. An empty list or object is two."""
    count, quotes, rest = 1, 0, ""
    for start in range(0, len(text), _SLICE_CHARACTERS):
        plain = (rest + text[start : start + _SLICE_CHARACTERS]).replace("\\\\", "")
        rest = "\\" if plain.endswith("\\") else ""
        parts = plain.replace('\\"', "").split('"')
        outside_strings = "".join(parts[quotes % 2 :: 2])
        count += sum(map(outside_strings.count, ",[{"))
        quotes += len(parts) - 1
    return count
