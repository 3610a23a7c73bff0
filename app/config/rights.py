"""What an API key may do. Its line in the key file sets these as NAME=VALUE."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec

from app.config.settings import Option, options_of
from app.config.sources import canonical, convert
from llm.errors import LoadError
from llm.settings import Positive, about


class Rights(msgspec.Struct, frozen=True, kw_only=True):
    concurrent_requests: Annotated[Positive | None, about("Most requests open at once.")] = None
    tokens_per_minute: Annotated[Positive | None, about("Of prompts and replies together.")] = None
    reload: Annotated[bool, about("Whether it may reload the configuration.")] = True
    metrics: Annotated[bool, about("Whether it may read the metrics.")] = True


_OPTIONS = {canonical(option.name): option for option in options_of(Rights)}


def is_option(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and canonical(name) in _OPTIONS


def read_rights(words: list[str]) -> Rights:
    """No message quotes a word, since that may be a key."""
    values = {}
    for word in words:
        if not is_option(word):
            raise LoadError(
                f"after the key, a word must be NAME=VALUE with one of the names "
                f"{', '.join(_OPTIONS)}. A remark starts with #"
            )
        name, _, text = word.partition("=")
        if (option := _OPTIONS[canonical(name)]).name in values:
            raise LoadError(f"{canonical(name)} is set twice")
        values[option.name] = _value_of(option, text)
    return Rights(**values)


def _value_of(option: Option, text: str) -> Any:
    with suppress(msgspec.ValidationError):
        if (value := convert(option, text)) is not None:
            return value
    wanted = "yes or no" if option.type is bool else "a number of 1 or more, such as 4 or 20k"
    raise LoadError(f"{canonical(option.name)} must be {wanted}")
