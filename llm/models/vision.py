"""Finds the vision tower of a config, and has it describe itself."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from llm.errors import UnsupportedError
from llm.layers.tower import Tower
from llm.media import ImageFormat
from llm.models import towers
from llm.models.config import ModelConfig
from llm.models.tower_builder import TowerBuilder


class Vision(NamedTuple):
    tower: Tower
    format: ImageFormat
    modules: tuple[str, ...]  # The names of the tower's tensors begin with one of these.


Describe = Callable[[TowerBuilder], Vision]

_TOWERS: dict[str, Describe] = {}


def tower(*model_types: str) -> Callable[[Describe], Describe]:
    """A decorator that registers a tower under the `model_type` of the whole model's config."""

    def register(describe: Describe) -> Describe:
        _TOWERS.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def describe_vision(
    config: ModelConfig, read_processor: Callable[[], dict[str, Any]], tokenizer: Any
) -> Vision:
    """Builds the tower's blocks, without weights. An `UnsupportedError` says what is missing."""
    for module in pkgutil.iter_modules(towers.__path__):
        import_module(f"{towers.__name__}.{module.name}")
    if config.model_type not in _TOWERS:
        raise UnsupportedError(f"the tower of '{config.model_type}'")
    build = TowerBuilder(config, read_processor(), tokenizer)
    vision = _TOWERS[config.model_type](build)
    if unread := build.config.unread():
        listed = ", ".join(f"{name} = {value!r}" for name, value in unread.items())
        raise UnsupportedError(f"a tower with {listed}")
    return vision
