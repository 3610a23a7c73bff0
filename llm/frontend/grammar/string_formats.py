"""The values of `format` that constrain a string. Any other only annotates."""

import json
from functools import lru_cache

from llguidance import LLMatcher

from llm.frontend.grammar.schema_support import byte_matcher
from llm.frontend.grammar.schema_tree import Json, keyword_or

# llguidance's own formats admit the year 0, 29 February in any year, and a 61st second anywhere.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]+)?"
_TIME = f"(?:{_MINUTE}:[0-5][0-9]{_FRACTION}(?:[zZ]|[+-]{_MINUTE})|23:59:60{_FRACTION}[zZ])"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}
# An offset that the model was not told would change what it meant.
_LOCAL_TIME = f"{_MINUTE}(?::[0-5][0-9]{_FRACTION})?(?:[zZ]|[+-]{_MINUTE})?"
_LOCAL_FORMATS = _FORMATS | {
    "time": f"^(?:{_TIME}|{_LOCAL_TIME})$",
    "date-time": f"^{_DATE}[tT ](?:{_TIME}|{_LOCAL_TIME})$",
}


def with_real_dates(schema: Json, may_be_local: bool = False) -> Json:
    """Replaces a format of dates or times with a pattern that admits only those that exist."""
    formats = _LOCAL_FORMATS if may_be_local else _FORMATS
    if not (pattern := formats.get(keyword_or(schema, "format", ""))):
        return schema
    schema = {key: value for key, value in schema.items() if key != "format"}
    if "pattern" not in schema:
        return schema | {"pattern": pattern}
    return schema | {"allOf": [*keyword_or(schema, "allOf", []), {"pattern": pattern}]}


def without_unknown_format(schema: Json) -> Json:
    if isinstance(name := schema.get("format"), str) and _matcher(name) is None:
        return {key: value for key, value in schema.items() if key != "format"}
    return schema


def has_format(text: str, name: str) -> bool:
    if (matcher := _matcher(name)) is None:
        return True
    quoted = list(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
    return matcher.deep_copy().try_consume_tokens(quoted) == len(quoted)


@lru_cache(64)
def _matcher(name: str) -> LLMatcher | None:
    matcher = byte_matcher(with_real_dates({"type": "string", "format": name}))
    return None if matcher.is_error() else matcher
