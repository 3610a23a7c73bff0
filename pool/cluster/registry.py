"""What the frontends and replicas of a cluster share: each model's plans, and the holds on them."""

import asyncio
import time
from typing import Any, Literal

import ray

Stage = Literal["asked", "served"]

_ON_THE_HEAD = {"node:__internal_head__": 0.001}
# A hold lapses unless it is renewed, so that a frontend that dies blocks no replica for good.
HOLD_SECONDS = 60
_POLL_SECONDS = 0.25
# A replica that has not asked for this long no longer counts as waiting.
_GONE_SECONDS = 2


class Registry:
    """Runs as an actor that outlives the frontends. `app` is a model's name in Serve."""

    def __init__(self) -> None:
        self._plans: dict[tuple[str, Stage], bytes] = {}
        self._held_until: dict[tuple[str, str], float] = {}
        self._waiting_until: dict[tuple[str, str], float] = {}

    def record(self, app: str, stage: Stage, plan: bytes) -> None:
        self._plans[app, stage] = plan

    def recorded(self, app: str, stage: Stage) -> bytes | None:
        return self._plans.get((app, stage))

    def forget(self, app: str) -> None:
        self._plans = {key: plan for key, plan in self._plans.items() if key[0] != app}

    def hold(self, app: str, version: str) -> None:
        """Keeps the replicas of a version from serving once they have loaded."""
        self._held_until[app, version] = time.monotonic() + HOLD_SECONDS

    def release(self, app: str, version: str) -> None:
        self._held_until.pop((app, version), None)
        self._waiting_until.pop((app, version), None)

    def must_wait(self, app: str, version: str) -> bool:
        """Answers a replica that has loaded."""
        if is_held := time.monotonic() < self._held_until.get((app, version), 0):
            self._waiting_until[app, version] = time.monotonic() + _GONE_SECONDS
        return is_held

    def is_waiting(self, app: str, version: str) -> bool:
        """Whether a replica has loaded, and waits to be released."""
        return time.monotonic() < self._waiting_until.get((app, version), 0)


def open_registry() -> Any:
    """Returns a handle to the cluster's registry, which the first caller starts."""
    actor: Any = ray.remote(Registry)
    return actor.options(
        name="registry",
        namespace="hotslot",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=_ON_THE_HEAD,
        max_restarts=-1,
        max_task_retries=-1,
    ).remote()


async def until_released(app: str, version: str) -> None:
    registry = open_registry()
    while await registry.must_wait.remote(app, version):
        await asyncio.sleep(_POLL_SECONDS)
