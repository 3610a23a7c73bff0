"""Decodes a JSON body, and names the field at fault."""

import codecs
import re
from typing import TypeVar

import msgspec

from llm.errors import RequestError

Body = TypeVar("Body")

_PATH = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")


def decode_body(data: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error
    except RecursionError:
        raise RequestError("The body's JSON is nested too deeply.") from None


def _invalid(message: str) -> RequestError:
    parts = [match[1] for pattern in (_PATH, _MISSING) if (match := pattern.search(message))]
    param = ".".join(filter(None, parts)).replace("[...]", "") or None
    reason = _PATH.sub("", message)[:500]
    return RequestError(f"Invalid {param or 'body'}: {reason}", param)
