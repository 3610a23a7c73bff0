"""Reads and walks JSON schemas, however malformed they are."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin

Json = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Under these keywords, keys are names that the user chose.
NAMED_SCHEMAS = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependentRequired", "dependencies"),
)
DATA = ("const", "enum", "default", "examples")


class UnenforceableError(Exception):
    """Says why a schema or a grammar cannot be enforced."""


def applied(given: list[Any], root: Json, combinators: tuple[str, ...]) -> Iterator[Json | bool]:
    """Yields the given schemas, and those that their `$ref` and `combinators` lead to."""
    pending, seen = given[::-1], set()
    while pending:
        schema = pending.pop()
        if id(schema) in seen or not isinstance(schema, dict | bool):
            continue
        seen.add(id(schema))
        yield schema
        if isinstance(schema, dict):
            for combinator in combinators:
                pending += reversed(keyword_or(schema, combinator, []))
            pending.append(referenced(schema, root))


def declared_keys(schemas: list[Json]) -> dict[str, None]:
    """Returns the keys under `properties`, as an ordered set."""
    return dict.fromkeys(key for each in schemas for key in keyword_or(each, "properties", {}))


def required_keys(schemas: list[Json]) -> dict[str, None]:
    """Returns the keys under `required`, as an ordered set."""
    keys = (key for each in schemas for key in keyword_or(each, "required", []))
    return dict.fromkeys(key for key in keys if isinstance(key, str))


def asks_for_other_keys(schemas: list[Json]) -> bool:
    """Whether one of an object's schemas calls for keys that have no declared name or pattern."""
    keywords = ("additionalProperties", "unevaluatedProperties", "propertyNames")
    named = len(declared_keys(schemas) | required_keys(schemas))
    return any(
        any(each.get(keyword, False) is not False for keyword in keywords)
        or keyword_or(each, "minProperties", 0) > named
        for each in schemas
    )


def keyword_or(schema: Json, keyword: str, default: object) -> Any:
    """Returns the keyword's value, or the default if it is absent or of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, type(default)) else default


def referenced(schema: Json, root: Json) -> Any:
    """Returns what the schema's `$ref` points at, or None if it is no pointer into `root`."""
    start, *path = unquote(keyword_or(schema, "$ref", "")).split("/")
    target: Any = root if start == "#" else None
    try:
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def rewrite(schema: Json, *edits: Callable[[Json], Json]) -> Json:
    """Applies the edits to the schema, and to each one inside it."""

    def inside(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inside, value))
        return rewrite(value, *edits) if isinstance(value, dict) else value

    for edit in edits:
        schema = edit(schema)
    rewritten = {}
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            rewritten[key] = {name: inside(each) for name, each in value.items()}
        else:
            rewritten[key] = value if key in DATA else inside(value)
    return rewritten


def with_plain_references(schema: Json) -> Json:
    """Returns a copy in which each `$ref` by `$id` or `$anchor` is a pointer from the root."""
    root = rewrite(schema)
    pointers: dict[str, str] = {"": "#"}
    referrers: list[tuple[Json, str]] = []
    pending: list[tuple[Any, str, str]] = [(root, "#", "")]
    while pending:
        each, pointer, base = pending.pop()
        if not isinstance(each, dict):
            continue
        if isinstance(each.get("$id"), str):
            uri = _joined(base, each.pop("$id")).removesuffix("#")
            pointers[uri], base = pointer, uri.partition("#")[0]
        if isinstance(each.get("$anchor"), str):
            pointers[f"{base}#{each.pop('$anchor')}"] = pointer
        if isinstance(each.get("$ref"), str):
            referrers.append((each, _joined(base, each["$ref"])))
        pending += ((child, f"{pointer}/{path}", base) for path, child in _children(each))
    for each, uri in referrers:
        document, _, fragment = uri.partition("#")
        if uri in pointers:
            each["$ref"] = pointers[uri]
        elif document in pointers and fragment[:1] in ("", "/"):
            each["$ref"] = pointers[document] + fragment
    return root


def _children(schema: Json) -> Iterator[tuple[str, Any]]:
    """Yields each value that may be a schema, with its JSON pointer from this one."""
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((f"{key}/{_step(name)}", each) for name, each in value.items())
        elif key not in DATA and isinstance(value, list):
            yield from ((f"{_step(key)}/{index}", each) for index, each in enumerate(value))
        elif key not in DATA and isinstance(value, dict):
            yield _step(key), value


def _step(key: str) -> str:
    return quote(key.replace("~", "~0").replace("/", "~1"), safe="$~")


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base such as a URN.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
