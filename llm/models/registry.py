"""Finds the family of a config, and has it describe the model."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from llm.errors import LoadError, UnsupportedError
from llm.layers.block import declared
from llm.layers.decoder import Decoder
from llm.models import families
from llm.models.config import ModelConfig, invalid_config
from llm.models.options import Options
from llm.ops.moe import RouterSpec

Family = Callable[[Options], Decoder]

_FAMILIES: dict[str, Family] = {}
_TOWERS: dict[str, tuple[str, ...]] = {}
# Wrappers such as LLaVA take any family's text model, so no family lists their towers.
_OUTSIDE_THE_TEXT_MODEL = r"^(?!(model\.)?(language|text)_model\.|lm_head\.)"


def family(*model_types: str) -> Callable[[Family], Family]:
    """A decorator that registers a family under the `model_type` of its text config."""

    def register(describe: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def wrapper(*model_types: str, towers: tuple[str, ...]) -> None:
    """Registers multimodal models whose text model runs alone. `towers` are left unread."""
    _TOWERS.update(dict.fromkeys(model_types, towers))


def describe(config: ModelConfig) -> Decoder:
    """Builds the model's blocks, without weights. An `UnsupportedError` says what is missing."""
    for module in pkgutil.iter_modules(families.__path__):
        import_module(f"{families.__name__}.{module.name}")
    if config.text.model_type not in _FAMILIES:
        raise UnsupportedError(f"the architecture '{config.text.model_type}'")
    options = Options(config.text, config.is_tied)
    try:
        decoder = _FAMILIES[config.text.model_type](options)
        unread = options.unread()
    except LoadError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise invalid_config(error) from error
    if unread:
        raise UnsupportedError(", ".join(f"{name} = {value!r}" for name, value in unread.items()))
    if not decoder.states:
        raise LoadError("config.json is not valid: it has no attention and no recurrent layer")
    for routing in declared(RouterSpec, decoder):
        _check_routing(routing)
    towers = [rf"^(model\.)?{tower}\." for tower in _TOWERS.get(config.model_type, ())]
    if config.whole is not config.text and not towers:
        towers = [_OUTSIDE_THE_TEXT_MODEL]
    return replace(decoder, skipped=(*decoder.skipped, *towers))


def _check_routing(routing: RouterSpec) -> None:
    reachable = routing.experts
    if groups := routing.groups:
        size, rest = divmod(routing.experts, groups.count)
        if rest or size < groups.ranked_by or not 1 <= groups.kept <= groups.count:
            raise LoadError(
                f"config.json is not valid: {routing.experts} experts cannot form "
                f"{groups.count} groups of which a token uses {groups.kept}"
            )
        reachable = groups.kept * size
    if routing.active not in range(1, reachable + 1):
        raise LoadError(
            f"config.json is not valid: a token uses {routing.active} of {reachable} experts"
        )
