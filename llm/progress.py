"""Shows how far a slow part of a load has got."""

import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def with_progress(items: Sequence[Item], task: str, unit: str, delay: float = 0) -> Iterable[Item]:
    # tqdm itself reads this variable only when it is imported.
    is_off = bool(os.environ.get("TQDM_DISABLE"))
    return tqdm(items, desc=task, unit=unit, delay=delay, mininterval=0.5, disable=is_off)
