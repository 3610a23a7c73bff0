"""Which weights `--quantization` rounds, and to how many bits. `asked` is 16 without that flag."""

import logging
from collections.abc import Iterable

from llm.weights.quantized import BlockFormat, Weight, format_of
from llm.weights.specs import Role

log = logging.getLogger(__name__)

_FEWEST_BITS: dict[Role, int] = {"precise": 16, "vocabulary": 8}


def bits_of(role: Role, asked: int) -> int:
    return max(asked, _FEWEST_BITS.get(role, 0))


def kept_format(weight: Weight, role: Role, asked: int) -> BlockFormat | None:
    """The format that a stored weight stays in. Floats give way if fewer bits were asked for."""
    found = format_of(weight)
    return None if role == "precise" or (found and found.has_floats and asked < 16) else found


def warn_if_wider(kept: Iterable[BlockFormat], asked: int) -> None:
    if wider := sorted({each.name for each in kept if each.codes.bits > asked}):
        log.warning(
            "The file's %s weights stay as they are, not in %d bits: integers are not rounded "
            "a second time",
            ", ".join(wider),
            asked,
        )
