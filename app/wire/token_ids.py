"""Decodes the fields that may hold millions of token ids, a piece at a time."""

import re
from functools import cache
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from app.wire.decoding import InPieces, decode_value
from llm.errors import RequestError
from llm.frontend.value_count import PIECE_BYTES, count_values

MAX_TOKEN_IDS = 1 << 21  # In one prompt.
MAX_PROMPTS = 4096
_LARGEST_VOCABULARY = 1 << 19
_ID_BEFORE_OTHERS = re.compile(rb"\[\s{0,1000}[-0-9]")
_COMMA = re.compile(rb",")

_Ids = tuple[int, ...]
# Equal ids share one integer object, which cuts the memory of each from 40 bytes to 8.
_Shared = dict[int, int]


def _ids(raw: Raw, param: str, shared: _Shared | None = None) -> _Ids:
    if count_values(raw, MAX_TOKEN_IDS) > MAX_TOKEN_IDS:
        raise RequestError(f"{param} may have {MAX_TOKEN_IDS} token ids.", param)
    view, shared = memoryview(raw), {} if shared is None else shared
    if not _starts_with(raw, b"["):
        return decode_value(raw, _Ids, param)
    ids: list[int] = []
    start = 1
    while start < len(view):
        comma = _COMMA.search(view, start + PIECE_BYTES)
        end = comma.start() if comma else len(view) - 1
        try:
            piece = decode_value(b"[%b]" % bytes(view[start:end]), _Ids, param)
        except RequestError:
            raise RequestError(f"{param} may hold only token ids.", param) from None
        ids += map(shared.setdefault, piece, piece) if _can_share(piece) else piece
        start = end + 1
    return tuple(ids)


def _starts_with(raw: Raw, mark: bytes) -> bool:
    return bytes(memoryview(raw)[:1]) == mark


def _can_share(piece: _Ids) -> bool:
    """Other numbers are no tokens, and could fill the table or be chosen to collide in it."""
    return min(piece, default=0) >= 0 and max(piece, default=0) < _LARGEST_VOCABULARY


@cache
def _first_prompts() -> type[msgspec.Struct]:
    """Returns a type that takes one item more than the limit from an array, and skips the rest."""
    fields = [(f"item{index}", Raw, Raw()) for index in range(MAX_PROMPTS + 1)]
    return msgspec.defstruct("Prompts", fields, array_like=True)


def _prompts(raw: Raw, param: str) -> str | list[str | _Ids]:
    if not _starts_with(raw, b"["):
        return decode_value(raw, str, param)
    if _ID_BEFORE_OTHERS.match(memoryview(raw)):
        return [_ids(raw, param)]
    items = list(filter(None, msgspec.structs.astuple(decode_value(raw, _first_prompts(), param))))
    if not 0 < len(items) <= MAX_PROMPTS:
        raise RequestError(f"{param} may have from 1 to {MAX_PROMPTS} prompts.", param)
    shared: _Shared = {}
    return [
        decode_value(item, str, f"{param}[{index}]")
        if _starts_with(item, b'"')
        else _ids(item, f"{param}[{index}]", shared)
        for index, item in enumerate(items)
    ]


TokenIds = Annotated[_Ids, InPieces(_ids)]
# A text, one prompt's ids, or several prompts of either kind.
Prompts = Annotated[str | Annotated[list[str | int | _Ids], Meta(min_length=1)], InPieces(_prompts)]


def prompt_contents(given: Prompts, param: str) -> list[str | _Ids]:
    """Returns each prompt's text or token ids."""
    if isinstance(given, str):
        return [given]
    tokens = tuple(item for item in given if isinstance(item, int))
    prompts = [item for item in given if not isinstance(item, int)]
    if tokens and prompts:
        raise RequestError(f"{param} mixes token ids with whole prompts.", param)
    return prompts or [tokens]
