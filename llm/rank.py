"""One rank among those that share a model, and its means of reaching the others."""

from dataclasses import dataclass, field
from mmap import mmap
from typing import Any

# What a rank can offer the others at one meeting. More rows take more meetings.
SLOT_BYTES = 4 << 20
# A rank's region of the exchange is a page of flags and two slots; see cpu/kernels/collective.c.
REGION_BYTES = 4096 + 2 * SLOT_BYTES


@dataclass(eq=False)
class Rank:
    """Its part of a model follows from the two numbers. Only a step needs one of the others."""

    index: int = 0
    count: int = 1
    # For the cpu back end: `exchange_bytes` of zeros that all the ranks have mapped.
    exchange: mmap | memoryview | None = field(default=None, repr=False)
    # For the others: a process group of torch.distributed. None stands for the default group.
    group: Any = field(default=None, repr=False)


def exchange_bytes(ranks: int) -> int:
    return ranks * REGION_BYTES
