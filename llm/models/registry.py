"""Finds the family of a config, and has it describe the model."""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from llm.errors import LoadError, UnsupportedError
from llm.layers.decoder import Decoder
from llm.models import families
from llm.models.config import ModelConfig, invalid_config
from llm.models.options import Options

Family = Callable[[Options], Decoder]

_FAMILIES: dict[str, Family] = {}


def family(*model_types: str) -> Callable[[Family], Family]:
    """A decorator that registers a family under the `model_type` of its text config."""

    def register(describe: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def describe(config: ModelConfig) -> Decoder:
    """Builds the model's blocks, without weights. Raises `UnsupportedError` with what is missing."""
    for module in pkgutil.iter_modules(families.__path__):
        import_module(f"{families.__name__}.{module.name}")
    if config.text.model_type not in _FAMILIES:
        raise UnsupportedError(f"the architecture '{config.text.model_type}'")
    options = Options(config.text, config.is_tied)
    try:
        decoder = _FAMILIES[config.text.model_type](options)
    except LoadError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise invalid_config(error) from error
    if unread := options.unread():
        raise UnsupportedError(", ".join(f"{name} = {value!r}" for name, value in unread.items()))
    return decoder
