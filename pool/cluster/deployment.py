"""Asks Ray Serve for a model's replicas, and reads how that is going."""

import hashlib
import re
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from llm.errors import LoadError
from pool.cluster.connection import QUIET_SERVE, Connection, needs_of, resources_of
from pool.cluster.plan import Plan, forget, origin_of, record, recorded, version_of
from pool.cluster.replica import Replica
from pool.cluster.revision import pinned
from pool.cluster.router import PrefixRouter
from pool.settings import ModelSettings
from pool.sizing import size_pool

# Serve needs no limit on requests, since a replica refuses those that it cannot hold.
_NO_LIMIT = 1 << 20
_DRAIN_SECONDS = 3600
_UNSCHEDULED = "to be scheduled"


class Deployer:
    """Deploys one model's replicas. Its calls block."""

    replica: type[Replica] = Replica
    router: type[PrefixRouter] = PrefixRouter

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[-40:].strip("-")
        self._app = f"hotslot-{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def plan(self, settings: ModelSettings, most_replicas: int) -> Plan:
        """Plans the replicas. The same settings keep their plan, even if nodes came or went."""
        origin, served = origin_of(settings, most_replicas), recorded(self._app, "served")
        if served and served.origin == origin:
            return served
        placed = self._connection.placed(settings, most_replicas)
        if served and not self._connection.could_hold(placed):
            # The old replicas would be stopped for new ones that can never start.
            raise LoadError(f"no node can hold a replica ({needs_of(placed)})")
        placed = pinned(placed, self._connection.node_for(placed))
        return Plan(origin, version_of(placed), placed)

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
        deployment = serve.deployment(self.replica).options(
            name="replicas",
            version=plan.version,
            _internal=True,  # The only way to name a version. A random one would restart them all.
            **({"autoscaling_config": scaling} if most > fewest else {"num_replicas": fewest}),
            ray_actor_options=resources_of(placed),
            max_ongoing_requests=_NO_LIMIT,
            request_router_config=RequestRouterConfig(**routing),
            # Without room for a spare, an old replica must stop before its successor can start.
            max_surge_percent=10 * self._connection.has_room_for(placed),
            health_check_period_s=2,
            health_check_timeout_s=10,
            graceful_shutdown_timeout_s=_DRAIN_SECONDS,
            logging_config=QUIET_SERVE,
        )
        record(self._app, "asked", plan)
        bound = deployment.bind(placed, plan.version)
        target = serve.RunTarget(bound, self._app, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        return handle

    def lacks_room(self, plan: Plan) -> bool:
        """Returns whether replicas wait for room. Raises if they can never start."""
        status, message = self._status()
        if not status or not self._is_current(plan):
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
        record(self._app, "served", plan)

    def roll_back(self, plan: Plan) -> None:
        """Returns to what served last, whichever frontend had asked for that."""
        if self._is_current(plan):
            if served := recorded(self._app, "served"):
                self.deploy(served)
            else:
                self.delete()

    def delete(self) -> None:
        forget(self._app)
        serve.delete(self._app, _blocking=False)

    def _status(self) -> tuple[str, str]:
        if not (app := serve.status().applications.get(self._app)):
            return "", ""
        message = "\n".join(each.message for each in app.deployments.values()) or app.message
        return app.status, message

    def _is_current(self, plan: Plan) -> bool:
        asked = recorded(self._app, "asked")
        return bool(asked and asked.version == plan.version)


def _cause_in(message: str) -> str:
    """The end of a traceback, without its colours, its type and a replica's version."""
    last = re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]
    return re.sub(r"^.*?Error: (\[\w+\] )?", "", last)
