"""Fixes the commits of a model and its adapters on the hub, so that all replicas load the same."""

import logging
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llm.errors import LoadError, first_line
from llm.weights.model_name import ModelName
from pool.settings import ModelSettings

log = logging.getLogger(__name__)


def pinned(placed: ModelSettings, node: str | None) -> ModelSettings:
    """Asks on a node that could hold a replica: the frontend may lack its token and its cache."""
    names = [placed.model, *(placed.lora_modules or {}).values()]
    if not (on_hub := list(filter(_is_on_hub, names))):
        return placed
    task: Any = ray.remote(max_calls=1)(with_commits)  # Its process ends, and frees torch's memory.
    where = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
    try:
        found: ModelSettings | LoadError = ray.get(
            task.options(num_cpus=0, scheduling_strategy=where).remote(placed)
        )
    except RayError as error:
        found = LoadError(f"cannot find the commit of {', '.join(on_hub)}: {first_line(error)}")
    if not isinstance(found, LoadError):
        return found
    if node:
        raise found
    # The cluster has yet to grow, and its workers may have the access that its head lacks.
    log.warning("Each replica will find its own commit, unless revision names one: %s", found)
    return placed


def with_commits(placed: ModelSettings) -> ModelSettings | LoadError:
    """Returns a refusal, since Ray would wrap a raised one in its traceback."""
    # These import torch, which a frontend has no use for.
    from llm.weights.checkpoint import Checkpoint
    from llm.weights.lora.source import pinned_adapter

    revision, adapters = placed.revision, dict(placed.lora_modules or {})
    try:
        if _is_on_hub(placed.model):
            revision = Checkpoint(placed.model, revision).commit
    except LoadError as error:
        return error
    for name, path in adapters.items():
        try:
            adapters[name] = pinned_adapter(path) if _is_on_hub(path) else path
        except LoadError as error:
            return LoadError(f"the adapter {name}: {error}")
    return replace(placed, revision=revision, lora_modules=adapters or None)


def _is_on_hub(name: str) -> bool:
    return not ModelName.parse(name).path
