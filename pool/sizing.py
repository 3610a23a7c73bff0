"""How many slots the graph queue has, and why."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from llm.errors import LoadError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolSize:
    """`slots` requests run at once. When not `pooled`, each gets a fresh context."""

    slots: int
    pooled: bool
    reason: str

    def __str__(self) -> str:
        if self.pooled:
            why = ": one for each of max-num-seqs" * self.reason.upper().endswith("AUTO")
            return f"{self.slots} slots ({self.reason}){why}"
        return f"off ({self.reason}); up to {self.slots} fresh contexts at once"


def size_pool(
    explicit: int | str | None,
    ceiling: int,
    environment: Mapping[str, str],
    has_single_use_hook: bool = False,
) -> PoolSize:
    """The first rule that matches wins: an explicit value, the environment, the hook, AUTO."""
    if explicit is None:
        if environment.get("OVMS_GRAPH_QUEUE_OFF") == "1":
            return PoolSize(ceiling, False, "OVMS_GRAPH_QUEUE_OFF=1")
        if has_single_use_hook:
            return PoolSize(ceiling, False, "the logits processor is not declared reusable")
        return PoolSize(ceiling, True, "AUTO")
    slots, reason = read_size(explicit), f"graph-queue-size {str(explicit).strip()}"
    if slots is None:
        return PoolSize(ceiling, True, reason)
    if slots <= 0:
        return PoolSize(ceiling, False, reason)
    if slots > ceiling:
        log.warning("graph-queue-size %s is above max-num-seqs; using %d", slots, ceiling)
    return PoolSize(min(slots, ceiling), True, reason)


def read_size(explicit: int | str) -> int | None:
    """None for AUTO."""
    value = str(explicit).strip()
    if value.upper() == "AUTO":
        return None
    if not re.fullmatch(r"-1|[0-9]{1,18}", value):
        raise LoadError(f"graph-queue-size must be AUTO, -1, 0 or more, not {explicit!r}")
    return int(value)
