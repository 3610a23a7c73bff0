"""Fixes the commit of a model on the hub, so that every replica loads the same weights."""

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
    if ModelName.parse(placed.model).path:
        return placed
    task: Any = ray.remote(max_calls=1)(_find_commit)  # Its process ends, and frees torch's memory.
    where = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
    try:
        found = ray.get(task.options(num_cpus=0, scheduling_strategy=where).remote(placed))
    except RayError as error:
        found = LoadError(f"cannot find the commit of {placed.model}: {first_line(error)}")
    if not isinstance(found, LoadError):
        return replace(placed, revision=found)
    if node:
        raise found
    # The cluster has yet to grow, and its workers may have the access that its head lacks.
    log.warning("Each replica will find its own commit, unless revision names one: %s", found)
    return placed


def _find_commit(placed: ModelSettings) -> str | LoadError | None:
    """Returns a refusal, since Ray would wrap a raised one in its traceback."""
    from llm.weights.checkpoint import Checkpoint  # Imports torch, which a frontend has no use for.

    try:
        return Checkpoint(placed.model, placed.revision).commit
    except LoadError as error:
        return error
