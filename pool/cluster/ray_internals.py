"""Every use of Ray's private parts, each with the reason why no public call will do.

They are why pyproject.toml holds Ray to one minor version. Check each when that changes.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from ray._private import state, worker
from ray._private.node import Node
from ray.serve import Deployment
from ray.serve.handle import DeploymentHandle

# Logs the errors of the callbacks that deliver results.
CALLBACK_LOGGER = "ray._raylet"


def leave_out_api_server() -> None:
    """Keeps every head that this process starts from starting Ray's API server.

    Even with no dashboard and no usage reports, that server asks the clouds' metadata services
    where it runs. It would have no other job, and no option leaves it out.
    """
    _replace(Node, "start_api_server", lambda *_, **__: None)


def redirect_errors(report: Callable[[str], None]) -> None:
    """Ray prints the cluster's errors to stdout, even with `log_to_driver` off."""

    def report_lines(data: dict[str, Any], **_: object) -> None:
        for line in data["lines"]:
            report(line)

    _replace(worker, "print_to_stdstream", report_lines)


def free_resources_by_node() -> list[dict[str, float]]:
    """`ray.available_resources` has only their sum, and a replica must fit on one node."""
    return list(state.available_resources_per_node().values())


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Without a version of our own, Serve would replace all the replicas at each deploy."""
    return deployment.options(version=version, _internal=True)


async def call_every_replica(handle: DeploymentHandle[Any], method: str) -> list[Awaitable[Any]]:
    """Returns each replica's coming answer.

    Serve's `results_async` drops them all if one is late, and `results` starts a thread for each.
    """
    calls = await handle.broadcast(method)._fetch_replica_results_async()
    return [call.get_async() for call in calls]


def _replace(owner: object, name: str, function: Callable[..., None]) -> None:
    getattr(owner, name)  # Raises if Ray has renamed it, since the original would then still run.
    setattr(owner, name, function)
