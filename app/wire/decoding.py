"""Decodes a JSON body, and names the field at fault.

A large body is decoded a field at a time, and each field's values are counted before it is built.
"""

import codecs
import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, inspect
from msgspec.structs import FieldInfo

from app.wire.gil import build_uncollected, long_call
from llm.errors import RequestError
from llm.frontend.value_count import PIECE_BYTES, ValueBudget, refuse_too_many_fields

Body = TypeVar("Body", bound=Struct)
Value = TypeVar("Value")

_PATH = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")
_STEP = re.compile(r"\w+|\[[^]]*\]")
# The second is for an object's `type` that matches none of a union's tags.
_OUTSIDE_ENUM = ("Invalid enum value", "Invalid value")
# msgspec has three messages for half of a surrogate pair. These are for a string that it builds,
# and for one that it skips. Within six bytes of the body's end, it says "truncated" instead.
_HALF_PAIR_REASONS = re.compile("surrogate pair|unexpected end of hex escape")
_LAST_HALF_PAIR = re.compile(rb'(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}[^"]{0,4}".{0,4}\Z', re.DOTALL)
_HALF_PAIR = (
    "The body is not valid JSON: a string has a lone surrogate, an escape from \\ud800 to \\udfff "
    "without its other half. This happens when a text is cut in the middle of a character, such "
    "as an emoji. Remove the escape, or cut the text between characters."
)
_MESSAGE_END = 4096
_COLLECTED_BYTES = 2 * PIECE_BYTES


@dataclass(frozen=True)
class InPieces:
    """Annotates a field that, in a large body, has its own limits and is decoded by `decode`."""

    decode: Callable[[Raw, str], object]  # From its JSON and its name.


def decode_body(data: bytes, kind: type[Body]) -> Body:
    data = data.removeprefix(codecs.BOM_UTF8)
    if len(data) <= PIECE_BYTES:
        return decode_value(data, kind)
    refuse_too_many_fields(data)
    fields, outline = _outline(kind)
    given, budget, values = decode_value(data, outline), ValueBudget(), {}
    present = [(field, raw) for field in fields if (raw := getattr(given, field.name))]
    for field, raw in present:
        if field.type is not Raw and not _in_pieces(field):
            budget.spend(raw, field.encode_name)
    for field, raw in present:
        if field.type is Raw:
            values[field.name] = raw
        elif in_pieces := _in_pieces(field):
            values[field.name] = in_pieces.decode(raw, field.encode_name)
        else:
            values[field.name] = decode_value(raw, field.type, field.encode_name)
    return kind(**values)


def decode_value(data: bytes | Raw, kind: type[Value], param: str = "") -> Value:
    """Decodes JSON in one call. The caller has bounded what that builds."""
    decode: Callable[[], Value] = partial(_decoder(cast(Hashable, kind)).decode, data)
    try:
        with long_call():
            return build_uncollected(decode) if len(data) > _COLLECTED_BYTES else decode()
    except msgspec.ValidationError as error:
        message = str(error)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _malformed(str(error), data) from error
    except RecursionError:
        raise RequestError("The body's JSON is nested too deeply.") from None
    raise _invalid(message, data, kind, param)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    # Without strictness an integer may be written 2.0, as some languages write every number.
    return msgspec.json.Decoder(kind, strict=False, float_hook=_untyped_float)


def _untyped_float(text: str) -> float:
    """msgspec's own reader takes 10 microseconds for some, such as 1e308, and keeps the GIL."""
    if math.isinf(number := float(text)):
        raise ValueError("Number out of range")
    return number


@cache
def _outline(kind: type[Struct]) -> tuple[tuple[FieldInfo, ...], type[Struct]]:
    """Returns a body's fields, and a type that finds them without building their values."""
    fields = msgspec.structs.fields(kind)
    return fields, msgspec.defstruct(
        kind.__name__,
        [(each.name, Raw) if each.required else (each.name, Raw, Raw()) for each in fields],
        kw_only=True,
        rename={each.name: each.encode_name for each in fields},
        forbid_unknown_fields=kind.__struct_config__.forbid_unknown_fields,
    )


def _in_pieces(field: FieldInfo) -> InPieces | None:
    notes = getattr(field.type, "__metadata__", ())
    return next((note for note in notes if isinstance(note, InPieces)), None)


def _malformed(reason: str, data: bytes | Raw) -> RequestError:
    ends_in_half_pair = "truncated" in reason and _LAST_HALF_PAIR.search(memoryview(data)[-12:])
    if _HALF_PAIR_REASONS.search(reason) or ends_in_half_pair:
        return RequestError(_HALF_PAIR)
    return RequestError(f"The body is not valid JSON: {reason}")


def _invalid(message: str, data: bytes | Raw, kind: type, field: str) -> RequestError:
    if len(message) > 2 * _MESSAGE_END:  # It quotes a long value.
        message = message[:_MESSAGE_END] + message[-_MESSAGE_END:]
    path, missing = (m[1] if (m := each.search(message)) else "" for each in (_PATH, _MISSING))
    param = ".".join(filter(None, (field, path, missing))).replace(".[", "[").replace("[...]", "")
    reason = _PATH.sub("", message)[:500]
    if reason.startswith(_OUTSIDE_ENUM) and (allowed := _allowed_values(data, kind, path)):
        reason += f". It must be one of {', '.join(map(repr, allowed))}."
    return RequestError(f"Invalid {param or 'body'}: {reason}", param or None)


def _allowed_values(data: bytes | Raw, kind: type, path: str) -> list[object]:
    """Returns the values of the enum at a path such as `messages[0].role`."""
    value: Any = None
    with suppress(RequestError):  # The JSON may be broken further on.
        value = decode_value(data, object)
    types = list(_alternatives(inspect.type_info(kind)))
    for step in _STEP.findall(path):
        fields = value if isinstance(value, dict) else {}
        # Of a tagged union, only the member that the body names has a say.
        if tag := fields.get("type"):
            types = [each for each in types if getattr(each, "tag", None) == tag] or types
        is_index = isinstance(value, list) and step[1:-1].isdigit() and int(step[1:-1]) < len(value)
        value = value[int(step[1:-1])] if is_index else fields.get(step)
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
