"""Joins a rank to the others through torch.distributed: NCCL, HCCL, or gloo on a CPU."""

from importlib import import_module

import torch
from torch import distributed
from torch.distributed import FileStore  # type: ignore[attr-defined]

from llm.backends.device import Device
from llm.ranks.serve import SharedFile, own_rank

# All ranks are on one machine, so none has a reason to listen on the network.
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl"}


def join_group(device: Device, file: SharedFile) -> None:
    """The ranks find each other through the file."""
    index, count = own_rank()
    if device.kind == "hpu":
        import_module("habana_frameworks.torch.distributed.hccl")  # It registers itself.
    store = FileStore(file.path, count)
    distributed.init_process_group(
        _LIBRARIES[device.kind], store=store, rank=index, world_size=count
    )
    # The first reduction allocates the library's buffers, which free memory must show.
    distributed.all_reduce(device.zeros([1], torch.float32))
    device.wait()
