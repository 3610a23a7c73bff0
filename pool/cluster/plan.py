"""Describes a model's wanted replicas."""

import hashlib
from importlib.metadata import version as package_version
from typing import NamedTuple

from msgspec.structs import replace

from pool.settings import ModelSettings
from pool.source import source_of

_SCALE = ("replicas", "max_replicas", "target_ongoing_requests", "spare_wait_seconds")


class Plan(NamedTuple):
    origin: str  # A digest of all that it was made from.
    version: str  # Differs whenever the replicas must be replaced.
    placed: ModelSettings
    has_spare: bool = False  # Whether the cluster has just made room for one more replica.


def origin_of(settings: ModelSettings, most_replicas: int) -> str:
    return _digest(settings, most_replicas, source_of(settings))


def version_of(placed: ModelSettings) -> str:
    return _digest(replace(placed, **dict.fromkeys(_SCALE)), source_of(placed))


def _digest(*inputs: object) -> str:
    return hashlib.sha256(repr((package_version("hotslot"), inputs)).encode()).hexdigest()[:16]
