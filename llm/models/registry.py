"""Finds the family of a config, and has it describe the model."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from llm.errors import LoadError, UnsupportedError
from llm.layers.block import declared
from llm.layers.decoder import Decoder
from llm.layers.encoder import ApplyNorm
from llm.layers.network import Network
from llm.layers.pooling import PoolingNetwork
from llm.models import families
from llm.models.config import ModelConfig, invalid_config
from llm.models.options import Options
from llm.ops.moe import RouterSpec
from llm.weights.pooling_config import PoolingMode
from llm.weights.specs import OUTPUT_MATRIX

Family = Callable[[Options], Decoder]
# Without a pooling mode, it is asked for its classifier.
EncoderFamily = Callable[[Options, PoolingMode | None], PoolingNetwork]
Described = TypeVar("Described")

_ENCODERS: dict[str, EncoderFamily] = {}
_FAMILIES: dict[str, Family] = {}
_TOWER_MODULES: dict[str, tuple[str, ...]] = {}
# Wrappers such as LLaVA take any family's text model, so no family lists their towers.
_OUTSIDE_THE_TEXT_MODEL = r"^(?!(model\.)?(language|text)_model\.|lm_head\.)"


def family(*model_types: str) -> Callable[[Family], Family]:
    """A decorator that registers a family under the `model_type` of its text config."""

    def register(describe: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def encoder_family(*model_types: str) -> Callable[[EncoderFamily], EncoderFamily]:
    """A decorator that registers a family of encoders."""

    def register(describe: EncoderFamily) -> EncoderFamily:
        _ENCODERS.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def wrapper(*model_types: str, towers: tuple[str, ...]) -> None:
    """Registers multimodal models whose text model runs alone. `towers` are left unread."""
    _TOWER_MODULES.update(dict.fromkeys(model_types, towers))


def describe(config: ModelConfig) -> Decoder:
    """Builds the model's blocks, without weights. An `UnsupportedError` says what is missing."""
    _import_families()
    if config.text.model_type not in _FAMILIES:
        raise UnsupportedError(f"the architecture '{config.text.model_type}'")
    decoder = _built(_FAMILIES[config.text.model_type], config)
    if not decoder.states:
        raise LoadError("config.json is not valid: it has no attention and no recurrent layer")
    for routing in declared(RouterSpec, decoder):
        _check_routing(routing)
    towers = [rf"^(model\.)?{tower}\." for tower in _TOWER_MODULES.get(config.model_type, ())]
    if config.whole is not config.text and not towers:
        towers = [_OUTSIDE_THE_TEXT_MODEL]
    return replace(decoder, skipped=(*decoder.skipped, *towers))


def describe_network(config: ModelConfig) -> Network:
    """As `describe`, for a model of any task."""
    _import_families()
    kind, pooling = config.text.model_type, config.pooling
    encoder = None if getattr(config.text, "is_decoder", False) else _ENCODERS.get(kind)
    if encoder and pooling:
        return _built(lambda options: encoder(options, pooling.mode), config)
    if encoder:
        raise LoadError(
            f"this '{kind}' encoder can neither embed nor score: it has no modules.json with a "
            "Pooling module, and it is no classifier of sequences"
        )
    if pooling and pooling.mode != "lasttoken" and kind in _FAMILIES:
        head = f"{pooling.mode} pooling" if pooling.mode else "a classifier"
        raise UnsupportedError(f"{head} on a decoder")
    decoder = describe(config)
    if not pooling:
        return decoder
    return PoolingNetwork(
        embedding=decoder.embedding,
        embedding_scale=decoder.embedding_scale,
        layers=(*decoder.executed_layers, (ApplyNorm(decoder.final_norm),)),
        skipped=(*decoder.skipped, rf"{OUTPUT_MATRIX}\."),
    )


def _import_families() -> None:
    for module in pkgutil.iter_modules(families.__path__):
        import_module(f"{families.__name__}.{module.name}")


def _built(build: Callable[[Options], Described], config: ModelConfig) -> Described:
    options = Options(config.text, config.is_tied)
    try:
        network = build(options)
        unread = options.unread()
    except LoadError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise invalid_config(error) from error
    if unread:
        raise UnsupportedError(", ".join(f"{name} = {value!r}" for name, value in unread.items()))
    return network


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
