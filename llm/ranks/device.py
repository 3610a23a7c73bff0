"""The device as the server's process sees it, when the ranks' processes hold it."""

import gc
import os
import weakref
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from msgspec.structs import replace

from llm.backends.cpu.topology import default_threads, split_cores
from llm.backends.device import Device
from llm.backends.find_device import find_device, open_here
from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError, ParallelSizeError
from llm.hardware import format_size, resident_memory, return_freed_memory
from llm.ranks.group import LOOPBACK_ONLY, join_group
from llm.ranks.processes import Place, RankProcesses
from llm.runner.graphs.policy import GraphKind
from llm.settings import EngineSettings

_VISIBLE_CARDS = {"cuda": "CUDA_VISIBLE_DEVICES", "hpu": "HABANA_VISIBLE_MODULES"}
_FOR_ONE_RANK_ONLY = ("draft_model", "prompt_cache_dir")


class RankDevices(Device):
    """One device for each rank. It says what they are and what is free, and holds no tensor.

    Their processes end when the last model that uses them has gone.
    """

    def __init__(self, kind: str, places: list[Place]) -> None:
        self.processes = processes = RankProcesses(places)
        weakref.finalize(self, processes.stop_soon)
        try:
            self.handle = processes.create(_open, kind)
        except BaseException:
            processes.stop()
            raise
        name, self.graphs, self.cache_share = processes.call(_describe, self.handle)[0]
        self.kind = kind
        self.name = f"{name}, {processes.size} ranks" if processes.size > 1 else name
        self._has_group = False

    @property
    def failure(self) -> str | None:
        return self.processes.failure

    def describe_processes(self) -> str:
        sizes = zip(self.processes.pids, self.processes.call(resident_memory), strict=True)
        return ", ".join(f"process {pid} uses {format_size(size)}" for pid, size in sizes)

    def free_memory(self) -> int:
        """The least that any rank has. On a CPU they all see the same memory."""
        self.processes.wait_for_drops()
        return min(self.processes.call(_free_memory, self.handle))

    def total_memory(self) -> int:
        return min(self.processes.call(_total_memory, self.handle))

    def release_unused_memory(self) -> None:
        if not self.failure:
            self.processes.wait_for_drops()
            self.processes.call(_release_unused_memory, self.handle)

    def form_group(self) -> None:
        """Starts torch.distributed, once. Ranks on the cpu back end need none."""
        if not self._has_group:
            processes = self.processes
            one_piece = DEVICE_LOCKS[self.kind].held_for_ranks(lambda: 0)
            with processes.sharing_file() as (_, file), one_piece:
                processes.call_together(join_group, self.handle, file)
            self._has_group = True


# Models share the processes, since only one process can open a Gaudi.
_opened: weakref.WeakValueDictionary[str, RankDevices] = weakref.WeakValueDictionary()


def open_device(settings: EngineSettings) -> Device:
    """Only a single rank on a CPU runs in this process."""
    for setting in _FOR_ONE_RANK_ONLY:
        if settings.tensor_parallel_size > 1 and getattr(settings, setting):
            flag = setting.replace("_", "-")
            raise LoadError(f"{flag} cannot go with a tensor-parallel-size above 1")
    return find_device(settings, partial(_open_for_ranks, settings))


def with_threads_of_one_rank(settings: EngineSettings) -> EngineSettings:
    total = settings.threads or default_threads()
    return replace(settings, threads=max(1, total // settings.tensor_parallel_size))


def visible_cards(kind: str, wanted: int) -> list[str]:
    """Opens none of them. Only the bridge can count Gaudis, so a rank finds out if one lacks."""
    listed = [each for each in os.environ.get(_VISIBLE_CARDS[kind], "").split(",") if each]
    if kind == "hpu":
        return (listed or list(map(str, range(wanted)))) if find_spec("habana_frameworks") else []
    count = torch.cuda.device_count() if torch.version.cuda else 0
    return listed[:count] or list(map(str, range(count)))


def _open_for_ranks(settings: EngineSettings, kind: str) -> Device:
    size = settings.tensor_parallel_size
    if kind == "cpu" and size > 1:
        shares = split_cores(size, settings.threads or default_threads())
        places = [Place(LOOPBACK_ONLY, cpus) for cpus in shares]
    elif kind != "cpu" and (cards := visible_cards(kind, size)):
        places = _places_on_cards(kind, cards, size)
    else:
        return open_here(kind)  # For a card that is absent, this says what is missing.
    key = repr((kind, places))
    if (devices := _opened.get(key)) and not devices.failure:
        return devices
    for other in list(_opened.values()):
        if other.failure:
            other.processes.stop()  # It may not have freed its cards yet.
        elif kind == other.kind == "hpu":
            raise ParallelSizeError(
                f"tensor-parallel-size is {size}, but the device hpu is open with a size of "
                f"{other.processes.size}, and only one process can open a Gaudi: give all models "
                "the same size, and restart to change it"
            )
    devices = _opened[key] = RankDevices(kind, places)
    return devices


def _places_on_cards(kind: str, cards: list[str], size: int) -> list[Place]:
    if len(cards) < size:
        raise ParallelSizeError(
            f"tensor-parallel-size is {size}, but the device {kind} has only {len(cards)} "
            f"visible card{'s' if len(cards) > 1 else ''}"
        )
    if size == 1:
        return [Place({})]
    places = []
    for rank, card in enumerate(cards[:size]):
        if kind == "cuda":
            # A rank's own card comes first, and so is every thread's default. NCCL needs the rest.
            own = {_VISIBLE_CARDS[kind]: ",".join(cards[rank:size] + cards[:rank])}
        else:
            own = {"HLS_MODULE_ID": card, "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
        places.append(Place(LOOPBACK_ONLY | own))
    return places


# The rest runs in the ranks.


def _open(kind: str) -> Device:
    device = open_here(kind)
    import_module("llm.ranks.part")
    gc.freeze()  # A collection of the libraries' objects would stall a step.
    return device


def _describe(device: Device) -> tuple[str, GraphKind, float]:
    return device.name, device.graphs, device.cache_share


def _total_memory(device: Device) -> int:
    return device.total_memory()


def _free_memory(device: Device) -> int:
    with DEVICE_LOCKS[device.kind] if device.is_accelerator else nullcontext():
        gc.collect()
        return device.free_memory()


def _release_unused_memory(device: Device) -> None:
    _free_memory(device)
    return_freed_memory()
    device.release_unused_memory()
