"""Reads `lora-modules` in each of its spellings, vLLM's among them."""

from typing import Any

import msgspec
from msgspec import Struct, ValidationError

from pool.settings import ANY_NAME


class _Module(Struct, forbid_unknown_fields=True):
    name: str = ""
    path: str = ""
    base_model_name: str | None = None  # In vLLM it is only a label.


def read_lora_modules(value: Any) -> dict[str, str]:
    """Takes one entry, a list of entries, or a table of paths by name. Returns such a table."""
    paths: dict[str, str] = {}
    for module in _modules(value):
        name, path = module.name.strip(), module.path.strip()
        if not (name and path) or name == ANY_NAME:
            raise ValidationError(f"each adapter needs a path, and a name other than {ANY_NAME}")
        if name in paths:
            raise ValidationError(f"the name {name!r} is given twice")
        paths[name] = path
    return paths


def _modules(value: Any) -> list[_Module]:
    if isinstance(value, list):
        return [module for entry in value for module in _modules(entry)]
    if isinstance(value, dict):
        if value.keys() & {"name", "path"}:
            return [msgspec.convert(value, _Module)]
        return [_Module(*pair) for pair in msgspec.convert(value, dict[str, str]).items()]
    text = msgspec.convert(value, str).strip()
    if text.startswith(("{", "[")):
        return _modules(msgspec.json.decode(text))
    return [_pair(entry) for entry in text.split(",") if entry.strip()]


def _pair(entry: str) -> _Module:
    name, equals, path = entry.partition("=")
    if not equals:
        raise ValidationError(f"write {entry!r} as NAME=PATH, or if it is MODEL put it first")
    return _Module(name, path)
