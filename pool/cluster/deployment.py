"""Asks Ray Serve for a model's replicas, and reads how that is going."""

import hashlib
import pickle
import re
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from llm.errors import LoadError
from pool.cluster.connection import QUIET_SERVE, Connection, needs_of, resources_of
from pool.cluster.plan import Plan, origin_of, version_of
from pool.cluster.ray_internals import with_version
from pool.cluster.registry import Stage
from pool.cluster.replica import Replica
from pool.cluster.revision import pinned
from pool.cluster.router import PrefixRouter
from pool.settings import ModelSettings
from pool.sizing import size_pool

# Serve needs no limit on requests, since a replica refuses those that it cannot hold.
_NO_LIMIT = 1 << 20
_DRAIN_SECONDS = 3600
_SPARE_PERCENT = 10  # Rounded up to whole replicas.
_UNSCHEDULED = "to be scheduled"


class Deployer:
    """Deploys one model's replicas. Its calls block."""

    replica: type[Replica] = Replica
    router: type[PrefixRouter] = PrefixRouter

    def __init__(self, connection: Connection, name: str, known: Plan | None = None) -> None:
        """`known` is what this frontend serves. It stands in if the registry has lost its plans."""
        self._connection = connection
        self._registry = connection.registry
        self._known = known
        readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[-40:].strip("-")
        self._app = f"hotslot-{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def plan(self, settings: ModelSettings, most_replicas: int) -> Plan:
        """Plans the replicas. The same settings keep their plan, even if nodes came or went."""
        origin, served = origin_of(settings, most_replicas), self._served()
        if served and served.origin == origin:
            return served
        placed = self._connection.placed(settings, most_replicas)
        if served and not self._connection.could_hold(placed):
            # The old replicas would be stopped for new ones that can never start.
            raise LoadError(f"no node can hold a replica ({needs_of(placed)})")
        placed = pinned(placed, self._connection.node_for(placed))
        return Plan(origin, version_of(placed), placed)

    def replaces_replicas(self, plan: Plan) -> bool:
        served = self._served()
        return bool(served and served.version != plan.version)

    def asked_like(self, plan: Plan) -> Plan | None:
        """What any frontend asked Serve for last, if that has the plan's version."""
        asked = self._recorded("asked")
        return asked if asked and asked.version == plan.version else None

    def hold(self, plan: Plan) -> None:
        """Keeps the plan's new replicas from serving, for `HOLD_SECONDS` from now."""
        ray.get(self._registry.hold.remote(self._app, plan.version))

    def has_held_replica(self, plan: Plan) -> bool:
        return bool(ray.get(self._registry.is_waiting.remote(self._app, plan.version)))

    def release(self, plan: Plan) -> None:
        ray.get(self._registry.release.remote(self._app, plan.version))

    def deploy(self, plan: Plan) -> DeploymentHandle[Any]:
        """Asks Serve for the plan's replicas. Those of the same version keep running."""
        placed, (fewest, most) = plan.placed, plan.placed.replica_range
        slots = size_pool(placed.graph_queue_size, placed.max_num_seqs or 1, {}).slots
        scaling = {
            "min_replicas": fewest,
            "max_replicas": most,
            "target_ongoing_requests": placed.target_ongoing_requests or slots * 0.75,
        }
        routing: dict[str, Any] = {"request_router_class": self.router}
        # Without room for a spare, an old replica must stop before its successor can start.
        has_spare = plan.has_spare or self._connection.has_room_for(placed)
        deployment = serve.deployment(self.replica).options(
            name="replicas",
            **({"autoscaling_config": scaling} if most > fewest else {"num_replicas": fewest}),
            ray_actor_options=resources_of(placed),
            max_ongoing_requests=_NO_LIMIT,
            request_router_config=RequestRouterConfig(**routing),
            max_surge_percent=_SPARE_PERCENT if has_spare else 0,
            health_check_period_s=2,
            health_check_timeout_s=10,
            graceful_shutdown_timeout_s=_DRAIN_SECONDS,
            logging_config=QUIET_SERVE,
        )
        self._record("asked", plan)
        bound = with_version(deployment, plan.version).bind(placed, plan.version)
        target = serve.RunTarget(bound, self._app, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        return handle

    def lacks_room(self, plan: Plan) -> bool:
        """Returns whether replicas wait for room. Raises if they can never start."""
        status, message = self._status()
        if not status or not self.asked_like(plan):
            raise LoadError("another frontend has changed its replicas meanwhile")
        if status == "DEPLOY_FAILED" or f"[{plan.version}] " in message:
            raise LoadError(_cause_in(message))
        if status == "UNHEALTHY":  # Its message stays that of the replica that was lost.
            return not self._connection.has_room_for(plan.placed)
        return _UNSCHEDULED in message

    def trouble(self) -> str:
        """Why replicas are missing, if Serve knows."""
        status, message = self._status()
        if not status:
            return "another frontend has removed the model"
        return "the cluster has no room" if _UNSCHEDULED in message else _cause_in(message)

    def neighbours(self) -> list[str]:
        return sorted(serve.status().applications.keys() - {self._app})

    def keep(self, plan: Plan) -> None:
        self._record("served", plan)

    def roll_back(self, plan: Plan) -> None:
        """Returns to what served last, whichever frontend had asked for that."""
        if self.asked_like(plan):
            if served := self._served():
                self.deploy(served)
            else:
                self.delete()

    def delete(self) -> None:
        ray.get(self._registry.forget.remote(self._app))
        with suppress(TimeoutError):  # Serve goes on alone, if other frontends' requests take long.
            serve.delete(self._app)

    def _status(self) -> tuple[str, str]:
        if not (app := serve.status().applications.get(self._app)):
            return "", ""
        message = "\n".join(each.message for each in app.deployments.values()) or app.message
        return app.status, message

    def _served(self) -> Plan | None:
        return self._recorded("served") or self._known

    def _record(self, stage: Stage, plan: Plan) -> None:
        ray.get(self._registry.record.remote(self._app, stage, pickle.dumps(plan)))

    def _recorded(self, stage: Stage) -> Plan | None:
        data = ray.get(self._registry.recorded.remote(self._app, stage))
        return pickle.loads(data) if data else None


def _cause_in(message: str) -> str:
    """The end of a traceback, without its colours, its type and a replica's version."""
    last = re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]
    return re.sub(r"^.*?Error: (\[\w+\] )?", "", last)
