"""Replaces keywords that llguidance cannot enforce with the nearest ones that it can.

Each function edits one schema, and not those inside it. llguidance itself skips the keywords and
formats that it does not know, once it is told to be lenient.
"""

import re

from llm.frontend.grammar.schema_support import is_rounded
from llm.frontend.grammar.schema_tree import Json, keyword_or

# This is the largest double that fits in 64 signed bits, which llguidance's ranges need.
_LARGEST_BOUND = 2**63 - 1024
_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


def loosened(schema: Json) -> Json:
    schema = _with_key_names(_with_tightened_bounds(schema))
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _without_assertions(pattern)
    return schema


def without_fragile_keywords(schema: Json) -> Json:
    fragile = ["pattern", "multipleOf", "minProperties", "maxProperties"]
    kept = {k: v for k, v in schema.items() if k not in fragile or isinstance(v, dict)}
    for keyword in ("const", "enum"):
        if any(
            isinstance(each, dict | list) for each in keyword_or(kept, keyword, [kept.get(keyword)])
        ):
            del kept[keyword]
    if kept.pop("patternProperties", None):
        kept["additionalProperties"] = True
    return kept


def _with_tightened_bounds(schema: Json) -> Json:
    """Moves a huge bound inwards, to a number that a double holds. Drops other huge numbers."""
    kept = {}
    for keyword, value in schema.items():
        if not is_rounded(keyword, value):
            kept[keyword] = value
        elif keyword in _SIGNS and isinstance(value, int | float):
            sign = _SIGNS[keyword]
            if 0 < sign * value <= 2**64:  # A larger one is the limit of a float, not an integer.
                kept[keyword] = sign * min(int(sign * value) // 1024 * 1024, _LARGEST_BOUND)
    return kept


def _with_key_names(schema: Json) -> Json:
    """Writes a map's `propertyNames` as `patternProperties`, if it is an enum or a pattern."""
    names = keyword_or(schema, "propertyNames", {})
    if not names or schema.keys() & ("properties", "patternProperties"):
        return schema
    values = schema.get("additionalProperties", True)
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    if listed := [name for name in keyword_or(names, "enum", []) if isinstance(name, str)]:
        pattern = f"^(?:{'|'.join(map(re.escape, listed))})$"
    elif not (pattern := _without_assertions(keyword_or(names, "pattern", ""))):
        return schema
    return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}


def _without_assertions(pattern: str) -> str:
    """Removes word boundaries and look-arounds, which only ever narrow what a pattern matches."""
    kept, skipped_groups = [], 0
    for token in REGEX_TOKEN.findall(pattern):
        if token.startswith("(?") or (skipped_groups and token == "("):
            skipped_groups += 1
        elif skipped_groups and token == ")":
            skipped_groups -= 1
        elif not skipped_groups and token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
