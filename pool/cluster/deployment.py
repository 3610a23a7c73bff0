"""Asks Ray Serve for a model's replicas, and reads how that is going."""

import hashlib
import re
from importlib.metadata import version as package_version
from typing import Any

from msgspec.structs import replace
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from llm.errors import LoadError
from pool.cluster.connection import QUIET_SERVE, Connection, resources_of
from pool.cluster.replica import Replica
from pool.cluster.router import PrefixRouter
from pool.settings import ModelSettings
from pool.sizing import size_pool
from pool.source import source_of

# A replica's own line refuses what it cannot hold.
_NO_LIMIT = 1 << 20
_DRAIN_SECONDS = 3600
_UNSCALED = dict.fromkeys(("replicas", "max_replicas", "target_ongoing_requests"))


def version_of(settings: ModelSettings) -> str:
    """Differs whenever the replicas must be replaced."""
    inputs = package_version("hotslot"), replace(settings, **_UNSCALED), source_of(settings)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


class Deployer:
    """Its calls block."""

    replica: type[Replica] = Replica
    router: type[PrefixRouter] = PrefixRouter

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def deploy(self, name: str, settings: ModelSettings, version: str) -> DeploymentHandle[Any]:
        """Replicas of this version are kept, so another front door only joins them."""
        placed, (fewest, most) = self._connection.placed(settings), settings.replica_range
        slots = size_pool(placed.graph_queue_size, placed.max_num_seqs or 1, {}).slots
        scaling = {
            "min_replicas": fewest,
            "max_replicas": most,
            "target_ongoing_requests": settings.target_ongoing_requests or slots * 0.75,
        }
        routing: dict[str, Any] = {"request_router_class": self.router}
        deployment = serve.deployment(self.replica).options(
            name="replicas",
            version=version,
            _internal=True,  # The only way to name a version. A random one would restart them all.
            **({"autoscaling_config": scaling} if most > fewest else {"num_replicas": fewest}),
            ray_actor_options=resources_of(placed),
            max_ongoing_requests=_NO_LIMIT,
            request_router_config=RequestRouterConfig(**routing),
            # Without room for a spare, an old replica must stop before its successor can start.
            max_surge_percent=10 * self._connection.has_room_for(placed),
            max_constructor_retry_count=1,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=_DRAIN_SECONDS,
            logging_config=QUIET_SERVE,
        )
        target = serve.RunTarget(deployment.bind(placed, version), _app(name), route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        return handle

    def lacks_room(self, name: str) -> bool:
        """Raises if the replicas cannot load."""
        if not (app := serve.status().applications.get(_app(name))):
            raise LoadError("its deployment was deleted")
        message = "\n".join(each.message for each in app.deployments.values()) or app.message
        if app.status == "DEPLOY_FAILED":
            lines = re.sub(r"\x1b\[\d+m", "", message).strip().splitlines()
            raise LoadError(
                lines[-1].removeprefix("llm.errors.").partition("Error: ")[2] or lines[-1]
            )
        return "to be scheduled" in message

    def delete(self, name: str) -> None:
        serve.delete(_app(name), _blocking=False)


def _app(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[-40:].strip("-")
    return f"hotslot-{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
