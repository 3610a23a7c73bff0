"""Decodes a JSON body, and names the field at fault."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from llm.errors import RequestError

Body = TypeVar("Body")

_PATH = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")
_STEP = re.compile(r"\w+|\[[^]]*\]")
# The second is for an object's `type` that matches none of a union's tags.
_OUTSIDE_ENUM = ("Invalid enum value", "Invalid value")


def decode_body(data: bytes, kind: type[Body]) -> Body:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        # Without strictness an integer may be written 2.0, as some languages write every number.
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(str(error), data, kind) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error
    except RecursionError:
        raise RequestError("The body's JSON is nested too deeply.") from None


def _invalid(message: str, data: bytes, kind: type) -> RequestError:
    parts = [match[1] for pattern in (_PATH, _MISSING) if (match := pattern.search(message))]
    param = ".".join(filter(None, parts)).replace("[...]", "") or None
    reason = _PATH.sub("", message)[:500]
    if reason.startswith(_OUTSIDE_ENUM) and (path := _PATH.search(message)):
        allowed = _allowed_values(data, kind, path[1])
        reason += f". It must be one of {', '.join(map(repr, allowed))}."
    return RequestError(f"Invalid {param or 'body'}: {reason}", param)


def _allowed_values(data: bytes, kind: type, path: str) -> list[object]:
    """Returns the values of the enum at a path such as `messages[0].role`."""
    value: Any = None
    with suppress(
        msgspec.DecodeError, UnicodeDecodeError, RecursionError
    ):  # The body may be broken further on.
        value = msgspec.json.decode(data)
    types = [inspect.type_info(kind)]
    for step in _STEP.findall(path):
        if isinstance(value, list):
            value = {f"[{index}]": item for index, item in enumerate(value)}
        fields = value if isinstance(value, dict) else {}
        # Of a tagged union, only the member that the body names has a say.
        if tag := fields.get("type"):
            types = [each for each in types if getattr(each, "tag", None) == tag] or types
        value = fields.get(step)
        children = (child for parent in types for child in _children(parent, step))
        # A recursive union reaches the same type by many routes.
        types = list({id(t): t for child in children for t in _alternatives(child)}.values())
    enums = (each for each in types if isinstance(each, inspect.LiteralType))
    return list(dict.fromkeys(value for enum in enums for value in enum.values))


def _alternatives(kind: inspect.Type) -> Iterator[inspect.Type]:
    match kind:
        case inspect.Metadata():
            yield from _alternatives(kind.type)
        case inspect.UnionType():
            for member in kind.types:
                yield from _alternatives(member)
        case _:
            yield kind


def _children(parent: inspect.Type, step: str) -> Iterator[inspect.Type]:
    match parent:
        case inspect.StructType(tag=str(tag)) if step == parent.tag_field:
            yield inspect.LiteralType((tag,))
        case inspect.StructType():
            yield from (field.type for field in parent.fields if field.encode_name == step)
        case inspect.CollectionType() if step.startswith("["):
            yield parent.item_type
        case inspect.DictType() if step.startswith("["):
            yield parent.value_type
