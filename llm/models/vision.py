"""Finds the vision tower of a config, and has it describe itself."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from llm.errors import UnsupportedError
from llm.layers.tower import Tower
from llm.media import ImageFormat
from llm.models import towers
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


def find_tower(model_type: str) -> Describe:
    for module in pkgutil.iter_modules(towers.__path__):
        import_module(f"{towers.__name__}.{module.name}")
    if model_type not in _TOWERS:
        raise UnsupportedError(f"the tower of '{model_type}'")
    return _TOWERS[model_type]


def describe_vision(build: TowerBuilder) -> Vision:
    """Builds the tower's blocks, without weights. An `UnsupportedError` says what is missing."""
    vision = find_tower(build.whole.model_type)(build)
    if unread := build.config.unread():
        listed = ", ".join(f"{name} = {value!r}" for name, value in unread.items())
        raise UnsupportedError(f"a tower with {listed}")
    return vision
