"""Describes a model's wanted replicas, and stores that in the cluster for all frontends."""

import hashlib
import pickle
from importlib.metadata import version as package_version
from typing import Literal, NamedTuple

from msgspec.structs import replace
from ray.experimental import internal_kv

from pool.settings import ModelSettings
from pool.source import source_of

_SCALE = ("replicas", "max_replicas", "target_ongoing_requests")
Stage = Literal["asked", "served"]


class Plan(NamedTuple):
    origin: str  # A digest of all that it was made from.
    version: str  # Differs whenever the replicas must be replaced.
    placed: ModelSettings


def origin_of(settings: ModelSettings, most_replicas: int) -> str:
    return _digest(settings, most_replicas, source_of(settings))


def version_of(placed: ModelSettings) -> str:
    return _digest(replace(placed, **dict.fromkeys(_SCALE)), source_of(placed))


def record(app: str, stage: Stage, plan: Plan) -> None:
    internal_kv._internal_kv_put(f"{app} {stage}", pickle.dumps(plan))


def recorded(app: str, stage: Stage) -> Plan | None:
    data = internal_kv._internal_kv_get(f"{app} {stage}")
    return pickle.loads(data) if data else None


def forget(app: str) -> None:
    internal_kv._internal_kv_del(f"{app} ", del_by_prefix=True)


def _digest(*inputs: object) -> str:
    return hashlib.sha256(repr((package_version("hotslot"), inputs)).encode()).hexdigest()[:16]
