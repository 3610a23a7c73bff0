"""Reads the lines of a batch's input."""

import hashlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from app.http.access import RESERVED_ROUTES
from llm.errors import LoadError

ID_PREFIX = "hotslot-"
MAX_LINE_CHARACTERS = 256 << 20
# Without dots, colons and escapes, a path can name no other host and has only one spelling.
_PATH = re.compile(r"/?([\w-]+(?:/[\w-]+)*)/?", re.ASCII)
_MAX_PATH_CHARACTERS = 1024
# These match under any prefix, since a proxy may add or remove one.
_ADMINISTRATION = tuple(route.removeprefix("/v1") for route in RESERVED_ROUTES)

CustomId = Annotated[str, Meta(min_length=1)] | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Line(msgspec.Struct, kw_only=True, array_like=True):
    """A request to send, or with `fault` a bad line."""

    number: int
    id: str  # A digest of the line, by which a later run recognizes its result.
    custom_id: CustomId | None
    path: str = ""
    body: bytes = b""
    fault: str | None = None


class _Named(msgspec.Struct):
    custom_id: CustomId


class _Request(msgspec.Struct):
    url: str
    body: dict[str, Any]
    method: str | None = None


def read_lines(path: Path, model: str | None) -> Iterator[Line]:
    """Yields each line that is not blank. `model`, if given, replaces that of every request."""
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            texts = iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")
            for number, text in enumerate(texts, 1):
                if len(text) > MAX_LINE_CHARACTERS:
                    raise LoadError(f"{path}:{number} is over {MAX_LINE_CHARACTERS} characters")
                # Files that were joined have a byte-order mark on later lines too.
                if text := text.removeprefix("\ufeff").strip():
                    yield _parse(number, text, model)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


def bad_line(number: int, custom_id: CustomId | None, fault: str) -> Line:
    return Line(number=number, id=_id(number, custom_id, fault), custom_id=custom_id, fault=fault)


def _parse(number: int, text: str, model: str | None) -> Line:
    custom_id = None
    try:
        fields = msgspec.json.decode(text.encode())
        custom_id = msgspec.convert(fields, _Named).custom_id
        request = msgspec.convert(fields, _Request)
        path, body = _path_of(request), request.body
        # A result is a whole reply, whose content is the same as a stream's.
        body.pop("stream", None)
        body.pop("stream_options", None)
        return Line(
            number=number,
            id=_id(custom_id, path, body),
            custom_id=custom_id,
            path=path,
            body=msgspec.json.encode(body | {"model": model} if model else body),
        )
    except UnicodeError:
        return bad_line(number, custom_id, "This is not UTF-8 text; save the file as UTF-8")
    except RecursionError:
        return bad_line(number, custom_id, "The JSON is nested too deeply")
    except (msgspec.DecodeError, ValueError) as error:
        return bad_line(number, custom_id, _explain(error))


def _explain(error: Exception) -> str:
    return f"This is not valid JSON: {error}" if type(error) is msgspec.DecodeError else str(error)


def _path_of(request: _Request) -> str:
    if (request.method or "POST").strip().upper() != "POST":
        raise ValueError("method must be POST")
    found = _PATH.fullmatch(request.url.strip())
    if not found or len(request.url) > _MAX_PATH_CHARACTERS:
        raise ValueError("url must be a path on the server, such as /v1/chat/completions")
    path = f"/{found[1]}"
    if path.lower().endswith(_ADMINISTRATION):
        raise ValueError("url names a route that administers the server")
    return path


def _id(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]
