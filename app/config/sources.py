"""Reads settings from flags and the environment, and converts them as people write them."""

import argparse
import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.inspect import (
    BoolType,
    FloatType,
    IntType,
    StrType,
    StructType,
    UnionType,
    VarTupleType,
)

from app.config.lora_modules import read_lora_modules
from app.config.settings import GROUPS, OPTIONS, Option
from llm.errors import LoadError

_PREFIX = "HOTSLOT_"
CONFIG_VARIABLE = "HOTSLOT_CONFIG"
NAMES = "served_model_name"
_ADAPTERS = "lora_modules"
# Kubernetes sets these for any service whose name starts with "hotslot".
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_|_PORT=(tcp|udp)://")
# As in vLLM, lower case is decimal and upper case binary.
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SUFFIXED = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?)([kmgKMG])")
_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
# For these, `auto` and -1 ask for the default, as they do in vLLM and llama.cpp.
_AUTOMATIC = {"max_model_len", "max_num_seqs", "max_reply_tokens", "threads"}
_PLACEHOLDERS = {
    "log_level": "LEVEL",
    "model": "MODEL",
    "draft_model": "MODEL",
    NAMES: "NAME",
    _ADAPTERS: "NAME=PATH",
    "host": "ADDRESS",
    "api_key": "KEY",
    "api_key_file": "FILE",
    "chat_template": "FILE",
    "ssl_certfile": "FILE",
    "ssl_keyfile": "FILE",
    "prompt_cache_dir": "FOLDER",
    "gpu_memory_utilization": "FRACTION",
}


Values = dict[str, Any]


class Entry(NamedTuple):
    origin: str  # Where the user wrote it, for messages.
    name: str
    value: Any


def canonical(name: str) -> str:
    return name.lower().replace("_", "-")


_BY_NAME = {canonical(n): option for option in OPTIONS for n in (option.name, *option.other_names)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.set_defaults(translated=[])  # The entries that other servers' flags stand for.
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names:
            if name == "config":
                help_text = "Reads settings from a TOML file, or OVMS's config.json or graph.pbtxt."
                group.add_argument("--config", metavar="FILE", help=help_text)
                continue
            option = _BY_NAME[canonical(name)]
            flags = [f"--{canonical(each)}" for each in (option.name, *option.other_names)]
            group.add_argument(*flags, help=_help_text(option), **_parsing(option))


def _help_text(option: Option) -> str:
    has_default = option.default is not False and option.default not in (None, ())
    text = option.description + (f" Default: {option.default}." if has_default else "")
    return text.replace("%", "%%")  # argparse formats it.


def _parsing(option: Option) -> dict[str, Any]:
    if isinstance(option.kinds[0], BoolType):
        return {"action": argparse.BooleanOptionalAction}
    parsing = {"metavar": _placeholder(option)}
    if option.name == NAMES:  # A later flag replaces the names, as it does a single value.
        return parsing | {"nargs": "+"}
    if option.is_list or option.name == _ADAPTERS:
        return parsing | {"nargs": "+", "action": "extend"}
    return parsing


def with_dashed_flags(arguments: list[str]) -> list[str]:
    """Lets any flag be spelt with underscores."""
    return [re.sub(r"^--[\w-]+", lambda flag: canonical(flag[0]), text) for text in arguments]


def _placeholder(option: Option) -> str:
    if option.name in _PLACEHOLDERS:
        return _PLACEHOLDERS[option.name]
    if option.choices:
        return "{" + ",".join(option.choices) + "}"
    if option.is_object:
        return "JSON"
    return "N" if isinstance(option.kinds[0], IntType) else "TEXT"


def read_flags(flags: argparse.Namespace) -> Values:
    given = [(f"--{canonical(o.name)}", o.name, getattr(flags, o.name)) for o in OPTIONS]
    given.append(("MODEL", "model", flags.model_argument))
    return convert_all([entry for entry in given if entry[2] is not None] + flags.translated)


def read_environment(environment: Mapping[str, str]) -> Values:
    """An empty variable is unset, but a secret that came out empty must not open the server."""
    return convert_all(
        [
            (name, name.removeprefix(_PREFIX), value.split(",") if _lists_names(name) else value)
            for name, value in environment.items()
            if name.startswith(_PREFIX) and name != CONFIG_VARIABLE
            if value or name.startswith(f"{_PREFIX}API_KEY")
            if not _SERVICE_LINK.search(f"{name}={value}")
        ]
    )


def _lists_names(variable: str) -> bool:
    """Only a variable needs commas between names. Elsewhere a comma is part of the name."""
    return find_option(variable.removeprefix(_PREFIX)) is _BY_NAME[canonical(NAMES)]


def find_option(name: str) -> Option | None:
    return _BY_NAME.get(canonical(name))


def convert_all(entries: Iterable[tuple[str, str, Any]]) -> Values:
    """Each entry is where the user wrote it, the setting's name, and its value."""
    values: Values = {}
    for origin, name, value in entries:
        if not (option := find_option(name)):
            close = difflib.get_close_matches(canonical(name), _BY_NAME, n=1)
            hint = f"did you mean {close[0]}?" if close else "see hotslot serve --help"
            raise LoadError(f"{origin} is not a setting; {hint}")
        if option.name in values:
            raise LoadError(f"{origin} sets {canonical(option.name)} a second time")
        try:
            values[option.name] = convert(option, value)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            shown = "that" if option.name == "api_key" or type(value) is dict else repr(value)
            raise LoadError(f"{origin} cannot be {shown}: {_reason(option, error)}") from error
    return values


def _reason(option: Option, error: Exception) -> str:
    """msgspec's own messages speak of types, so those are replaced."""
    kind, text = option.kinds[0], str(error)
    if option.choices:
        return f"use one of {', '.join(option.choices)}"
    if option.is_object and not isinstance(error, msgspec.ValidationError):
        return f'{text}; write an object such as {{"name": true}}, in single quotes in a shell'
    if isinstance(kind, StructType):
        if "unknown field" in text:
            return f"{text}; the fields are {', '.join(field.name for field in kind.fields)}"
        for field in kind.fields:
            if text.endswith(f"`$.{field.name}`") and isinstance(field.type, UnionType):
                return f"{field.name} must be {_in_words(field.type.types[0])}"
    if option.name == _ADAPTERS or not text.startswith(("Expected", "Number", "Integer")):
        return text
    if option.name in _AUTOMATIC:
        return f"give auto, or {_in_words(kind)}"
    return f"give {_in_words(kind)}"


def _in_words(kind: msgspec.inspect.Type) -> str:
    match kind:
        case BoolType():
            return "true or false"
        case IntType(ge=int(least), le=int(most)):
            suffixes = ", which may end in k, m, g or K, M, G" if most > 1 << 16 else ""
            return f"a whole number from {least} to {most}{suffixes}"
        case IntType(ge=int(least)):
            return f"a whole number of {least} or more, which may end in k, m, g or K, M, G"
        case IntType():
            return "a whole number"
        case FloatType():
            return f"a number from {kind.ge:g} to {kind.le:g}"
        case StrType():
            return "text that is not empty"
        case VarTupleType():
            return "one or more texts, none of them empty"
    return 'an object such as {"name": true}'


def convert(option: Option, value: Any) -> Any:
    if option.name == _ADAPTERS:
        return read_lora_modules(value) or None
    if option.is_object:
        text = value if isinstance(value, str) else msgspec.json.encode(value)
        return msgspec.json.decode(text, type=option.type, strict=False)
    if option.is_list:
        texts = msgspec.convert([value] if isinstance(value, str) else value, list[str])
        if option.name == "allowed_origins" and len(texts) == 1 and texts[0].startswith("["):
            texts = msgspec.json.decode(texts[0], type=list[str])  # vLLM takes a JSON list.
        if option.name != NAMES:
            texts = [item for text in texts for item in text.split(",")]
        value = [text.strip() for text in texts]
        if option.name == "api_key" and not (value and all(value)):
            raise msgspec.ValidationError("a key is empty")
    if option.name in _AUTOMATIC and str(value).strip().lower() in ("auto", "-1"):
        return None
    if type(value) is int and str(value) in option.choices:
        value = str(value)
    if isinstance(value, str):
        value = value.strip()
        if option.choices:
            value = value.lower()
        elif isinstance(option.kinds[0], BoolType):
            value = _SWITCH_WORDS.get(value.lower(), value)
        elif isinstance(option.kinds[0], IntType) and (suffixed := _SUFFIXED.fullmatch(value)):
            value = int(float(suffixed[1]) * _MULTIPLIERS[suffixed[2]])
        elif isinstance(option.kinds[0], FloatType) and value.startswith("."):
            value = f"0{value}"
    # Lax conversion would turn the text "null" into None.
    is_text = isinstance(option.kinds[0], StrType)
    return msgspec.convert(value, option.type, strict=is_text)
