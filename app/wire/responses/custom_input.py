"""A custom tool's raw input, which the model writes as a function's one string argument."""

import json
import re

from app.wire.reply import Json

_KEY = "input"
_OPENING = re.compile(rf'"{_KEY}"\s*:\s*"')
# Whole characters only: neither half an escape, nor the first half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u[dD][c-fC-F]\w\w|(?=.{6}|")))*+'
)


def input_parameters(pattern: str | None) -> Json:
    string = {"type": "string"} | ({"pattern": pattern} if pattern else {})
    closed = {"required": [_KEY], "additionalProperties": False}
    return {"type": "object", "properties": {_KEY: string}} | closed


def as_arguments(raw_input: str) -> str:
    return json.dumps({_KEY: raw_input}, ensure_ascii=False)


class InputReader:
    """Reads the string out of a call's arguments while they are being written."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, arguments: str) -> str:
        """Takes the next piece of the arguments, and returns what it adds to the input."""
        self._unread += arguments
        if not self._is_open and (opening := _OPENING.search(self._unread)):
            self._unread, self._is_open = self._unread[opening.end() :], True
        if not (self._is_open and (whole := _CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        decoded: str = json.loads(f'"{whole[0]}"', strict=False)
        self._parts.append(re.sub("[\ud800-\udfff]", "\ufffd", decoded))
        return self._parts[-1]
