"""Reads settings from flags and the environment, and converts them as people write them."""

import argparse
import difflib
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.inspect import BoolType, IntType, StructType

from app.config.lora_modules import read_lora_modules
from app.config.settings import OPTIONS, Option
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


Values = dict[str, Any]


def canonical(name: str) -> str:
    return name.lower().replace("_", "-")


_BY_NAME = {canonical(n): option for option in OPTIONS for n in (option.name, *option.other_names)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument(
        "--config", metavar="FILE", help="A TOML file, or OVMS's config.json or graph.pbtxt."
    )
    for option in OPTIONS:
        flags = [f"--{canonical(name)}" for name in (option.name, *option.other_names)]
        has_default = option.default not in (None, False, ())
        help_text = option.description + (f" Default: {option.default}." if has_default else "")
        help_text = help_text.replace("%", "%%")  # argparse formats it.
        if isinstance(option.kinds[0], BoolType):
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=help_text)
        else:
            takes_several = option.is_list or option.name == _ADAPTERS
            listing: Any = {"action": "extend", "nargs": "+"} if takes_several else {}
            if option.name == NAMES:  # A later flag replaces the names, as it does a single value.
                listing["action"] = "store"
            parser.add_argument(*flags, metavar=_placeholder(option), help=help_text, **listing)


def with_dashed_flags(arguments: list[str]) -> list[str]:
    """Lets any flag be spelt with underscores."""
    return [re.sub(r"^--[\w-]+", lambda flag: canonical(flag[0]), text) for text in arguments]


def _placeholder(option: Option) -> str:
    if option.choices:
        return "{" + ",".join(option.choices) + "}"
    if option.name == _ADAPTERS:
        return "NAME=PATH"
    if option.is_object:
        return "JSON"
    if option.name == NAMES:
        return "NAME"
    return "N" if isinstance(option.kinds[0], IntType) else "TEXT"


def read_flags(flags: argparse.Namespace) -> Values:
    given = [(f"--{canonical(o.name)}", o.name, getattr(flags, o.name)) for o in OPTIONS]
    given.append(("MODEL", "model", flags.model_argument))
    return convert_all([entry for entry in given if entry[2] is not None])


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


def convert_all(entries: list[tuple[str, str, Any]]) -> Values:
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
            shown = "that" if option.name == "api_key" else repr(value)
            raise LoadError(f"{origin} cannot be {shown}: {_reason(option, error)}") from error
    return values


def _reason(option: Option, error: Exception) -> str:
    kind = option.kinds[0]
    if option.choices:
        return f"use one of {', '.join(option.choices)}"
    if isinstance(kind, IntType) and "got `str`" in str(error):
        return "give a whole number, which may end in k, m, g or K, M, G"
    if isinstance(kind, StructType) and "unknown field" in str(error):
        return f"{error}; the fields are {', '.join(field.name for field in kind.fields)}"
    if option.is_object and not isinstance(error, msgspec.ValidationError):
        return f'{error}; write an object such as {{"name": true}}, in single quotes in a shell'
    return str(error)


def convert(option: Option, value: Any) -> Any:
    if option.name == _ADAPTERS:
        return read_lora_modules(value) or None
    if option.is_object:
        text = value if isinstance(value, str) else msgspec.json.encode(value)
        return msgspec.json.decode(text, type=option.type, strict=False)
    if option.is_list:
        texts = msgspec.convert([value] if isinstance(value, str) else value, list[str])
        if option.name != NAMES:
            texts = [item for text in texts for item in text.split(",")]
        value = [text.strip() for text in texts]
        if option.name == "api_key" and not (value and all(value)):
            raise msgspec.ValidationError("a key is empty")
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
    # Lax conversion would turn the text "null" into None.
    is_text = isinstance(option.kinds[0], msgspec.inspect.StrType)
    return msgspec.convert(value, option.type, strict=is_text)
