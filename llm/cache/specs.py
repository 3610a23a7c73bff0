"""The state that a block can declare."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Window:
    """Limits attention to the last `size` tokens, or to the current run of `size` tokens."""

    size: int
    is_chunked: bool = False

    def first_visible(self, position: Any) -> Any:
        """The first position that a token sees, which may be negative. Takes arrays too."""
        if self.is_chunked:
            return position // self.size * self.size
        return position - self.size + 1


@dataclass(eq=False, kw_only=True)
class KvState:
    """One attention layer's keys and values. Layers that share them share this object."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: Window | None = None
    values_in_keys: bool = False  # A value is the last `value_dim` dimensions of its key (MLA).
    data: Any = field(default=None, repr=False)  # Set by the back end when it makes the cache.


@dataclass(eq=False, kw_only=True)
class RecurrentState:
    """A state whose size does not grow with the text: `pieces` runs of float32 values.

    Each piece, such as one head's matrix, is contiguous. The pieces may lie in different pages.
    """

    pieces: int
    piece_floats: int
    data: Any = field(default=None, repr=False)  # Set by the back end when it makes the cache.


State = KvState | RecurrentState
