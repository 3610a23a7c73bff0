"""Starts a local Ray or joins a cluster, and works out what a replica asks of it."""

import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from msgspec.structs import replace
from ray import serve

from llm.errors import LoadError, first_line
from llm.hardware import usable_threads
from llm.runner.capacity import slot_ceiling
from llm.weights.model_name import ModelName
from pool.cluster.ray_internals import free_resources_by_node, leave_out_api_server
from pool.cluster.ray_logs import adopt_ray_logs
from pool.cluster.registry import open_registry
from pool.settings import ModelSettings
from pool.sizing import size_pool

log = logging.getLogger(__name__)

QUIET_SERVE = {"log_level": "ERROR", "enable_access_log": False}
_QUIET_RAY: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# Otherwise a frozen replica would keep its cores or its card for as long as a draining one may.
_CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}}}
_CARDS = {"hpu": "HPU", "cuda": "GPU"}
# Only requests and events pass through it. Ray's default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 1 << 30
# A local Ray's cores are not rationed by it, so that a new replica can load beside the old.
_LOCAL_CORES = 1 << 16
_CONNECT_SECONDS = 10


def start_ray(cores: int) -> Any:
    leave_out_api_server()
    return ray.init(
        "local",
        include_dashboard=False,
        num_cpus=cores,
        object_store_memory=_OBJECT_STORE_BYTES,
        **_QUIET_RAY,
    )


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Puts our SIGTERM handler back. Ray's own, in Python and in C++, treat it as a crash."""
    ours = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as stop:
        if stop.code == signal.SIGTERM and callable(ours):  # Ray's handler got it meanwhile.
            ours(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, ours)


def _check_reachable(address: str) -> None:
    """Fails fast on a bad address, which Ray would retry for minutes while ignoring signals."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("the address must be the head's HOST:PORT, or auto")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


class Connection:
    def __init__(self, address: str | None) -> None:
        self.is_local = address is None
        log.info("Starting a local Ray" if self.is_local else f"Joining Ray at {address}")
        adopt_ray_logs()
        leave_out_api_server()  # Serve starts a Ray of its own if it is called without one.
        try:
            if address and address != "auto":
                _check_reachable(address)
            with _keeping_sigterm():
                context: Any = (
                    ray.init(address, **_QUIET_RAY) if address else start_ray(_LOCAL_CORES)
                )
            self.registry = open_registry()
            serve.start(
                proxy_location="Disabled",
                logging_config=QUIET_SERVE,
                controller_options=_CONTROLLER,
            )
        except Exception as error:
            action = "start Ray" if self.is_local else f"join Ray at {address}"
            raise LoadError(f"cannot {action}: {first_line(error)}") from error
        self.host: str = ray.util.get_node_ip_address()
        self.log_folder = Path(context.address_info["session_dir"], "logs")

    def close(self) -> None:
        """Stops a local Ray, or leaves a cluster, whose replicas stay for other frontends."""
        ray.shutdown()

    def placed(self, settings: ModelSettings, most_replicas: int) -> ModelSettings:
        """Fills in the device, the threads and the batch size where the settings give none."""
        resources = ray.cluster_resources()
        named = settings.backend if settings.device == "auto" else settings.device
        present = (kind for kind, resource in _CARDS.items() if resources.get(resource))
        device = named if named in ("cpu", *_CARDS) else next(present, "cpu")
        ranks = settings.tensor_parallel_size
        threads = settings.threads or (
            ranks if device in _CARDS else max(ranks, self._share_of_cores(most_replicas))
        )
        rows = slot_ceiling(settings, threads, device in _CARDS)
        placed = replace(_portable(settings), device=device, threads=threads, max_num_seqs=rows)
        card, wanted = _CARDS.get(device), settings.replica_range[0]
        if self.is_local and card and (cards := int(resources.get(card, 0))) < wanted * ranks:
            needs = f"a {card}" if ranks == 1 else f"{ranks} {card}s"
            raise LoadError(f"each replica needs {needs}, and Ray finds {cards} for {wanted}")
        return placed

    def has_room_for(self, placed: ModelSettings) -> bool:
        return any(_fits(placed, free) for free in free_resources_by_node())

    @contextmanager
    def asking_for_room(self, placed: ModelSettings) -> Iterator[Callable[[], bool]]:
        """Asks for a replica's resources, which makes an autoscaler add a node.

        Yields a call that waits a second and says whether they came. The block's end frees them.
        """
        group = ray.util.placement_group([_demand_of(placed)])
        try:
            yield partial(group.wait, 1)
        finally:
            ray.util.remove_placement_group(group)

    def could_hold(self, placed: ModelSettings) -> bool:
        return self.node_for(placed) is not None

    def node_for(self, placed: ModelSettings) -> str | None:
        """The id of a node that is large enough for a replica."""
        nodes = _resources_by_node().items()
        return next((node for node, whole in nodes if _fits(placed, whole)), None)

    def _share_of_cores(self, most_replicas: int) -> int:
        """Returns the most cores that each replica can have while all of them fit on the nodes."""
        nodes = [int(node.get("CPU", 0)) for node in _resources_by_node().values()]
        cores = [usable_threads()] if self.is_local else nodes
        shares = range(1, max(cores) + 1)
        fitting = (n for n in shares if sum(each // n for each in cores) >= most_replicas)
        return max(fitting, default=1)


def _resources_by_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _demand_of(placed: ModelSettings) -> dict[str, float]:
    """What a replica takes of one node, under Ray's names for resources."""
    demand: dict[str, float] = {"CPU": placed.threads or 1}
    if card := _CARDS.get(placed.device):
        demand[card] = placed.tensor_parallel_size
    return demand


def _fits(placed: ModelSettings, node: dict[str, float]) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in _demand_of(placed).items())


def resources_of(placed: ModelSettings) -> dict[str, Any]:
    """The same demand, as an actor's options."""
    demand = _demand_of(placed)
    return {"num_cpus": demand.pop("CPU"), "num_gpus": demand.pop("GPU", 0), "resources": demand}


def needs_of(placed: ModelSettings) -> str:
    needs, ranks = f"device {placed.device}, threads {placed.threads}", placed.tensor_parallel_size
    return f"{needs}, tensor-parallel-size {ranks}" if ranks > 1 else needs


def _portable(settings: ModelSettings) -> ModelSettings:
    """Resolves paths and variables, since a replica has its own folder and environment."""
    models = {name: getattr(settings, name) for name in ("model", "draft_model")}
    places = {name: ModelName.parse(model).place for name, model in models.items() if model}
    changes: dict[str, object] = {
        name: str(Path(getattr(settings, name)).absolute())
        for name, path in (places | {"chat_template": settings.chat_template}).items()
        if path and os.path.exists(path)  # noqa: PTH110 - Path would raise on a template's text.
    }
    if adapters := settings.lora_modules:
        changes["lora_modules"] = {
            name: str(Path(path).absolute()) if os.path.exists(path) else path  # noqa: PTH110
            for name, path in adapters.items()
        }
    # This folder need not exist yet. Each replica expands a ~ to its own user's home.
    if (folder := settings.prompt_cache_dir) and not folder.startswith("~"):
        changes["prompt_cache_dir"] = str(Path(folder).absolute())
    if settings.graph_queue_size is None and not size_pool(None, 1, os.environ).pooled:
        changes["graph_queue_size"] = 0
    return replace(settings, **changes)
