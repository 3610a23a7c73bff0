"""What the formats share: their description, and checked access to the tensors of one weight."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from llm.errors import LoadError, first_line
from llm.weights.quantized import BLOCK_SIZES, SHORTEST_SPAN, Factor, Quantized

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# A config's list of sizes is searched for every weight. Real ones have two or three.
MOST_SCHEMES = 64

Section = dict[str, Any]  # A `quantization_config`.
_Settings = TypeVar("_Settings")


@dataclass(frozen=True, kw_only=True)
class Format:
    """A quantized weight's tensors are named with one stem and several suffixes.

    The tensors tell which weights are quantized, so a config's patterns of names are never run.
    """

    codes: tuple[str, ...]  # The suffixes that the codes may have.
    companions: tuple[str, ...]  # The suffixes of scales, zero points and the like.
    ending: str = ""  # Follows the stem in the unquantized checkpoint's name.
    decode: Callable[["StoredWeight"], Quantized]


class Tile(NamedTuple):
    """The weights that share one scale. None stands for all of the outputs or inputs."""

    outputs: int | None
    inputs: int | None

    def size(self, shape: Sequence[int]) -> tuple[int, int]:
        """Its outputs and inputs in a weight of `shape`."""
        *_, outputs, inputs = shape
        return min(self.outputs or outputs, outputs), min(self.inputs or inputs, inputs)

    def counts(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales of a weight. The last tiles may be cut short."""
        *stack, outputs, inputs = shape
        height, width = self.size(shape)
        return (*stack, -(-outputs // height), -(-inputs // width))

    def fits(self, values: Tensor, shape: Sequence[int]) -> bool:
        """Writers add or drop axes of length 1, and may give a whole stack one scale."""
        counts = self.counts(shape)
        if self == PER_TENSOR and values.numel() == 1:
            return True
        if values.ndim == len(counts):
            return values.shape == counts
        return [n for n in values.shape if n != 1] == [n for n in counts if n != 1]

    def spread(self, values: Tensor, shape: Sequence[int]) -> Factor:
        """Gives each output its own row of the values, which must fit."""
        outputs, (height, width) = shape[-2], self.size(shape)
        values = values.reshape(1, 1) if values.numel() == 1 else values.reshape(self.counts(shape))
        if values.shape[-2] not in (1, outputs):
            values = values.index_select(-2, torch.arange(outputs) // height)
        return Factor(values, width)


PER_TENSOR = Tile(None, None)
PER_CHANNEL = Tile(1, None)


class StoredWeight:
    """The tensors of one quantized weight, by suffix. Every fault is a `LoadError`."""

    def __init__(
        self,
        stem: str,
        suffixes: Iterable[str],
        read: Callable[[str], Tensor],
        is_transposed: Callable[[str, Sequence[int]], bool],
    ) -> None:
        self._stem = stem
        self._read = read
        self._is_transposed = is_transposed
        self._unread = set(suffixes)

    def has(self, suffix: str) -> bool:
        """Whether there is such a tensor that is not yet taken."""
        return suffix in self._unread

    def is_transposed(self, shape: Sequence[int]) -> bool:
        """Whether codes of this shape are a stack that has its outputs last."""
        return self._is_transposed(self._stem, shape)

    def take(
        self, suffix: str, dtypes: Collection[torch.dtype], ndims: Collection[int] = ()
    ) -> Tensor:
        if not self.has(suffix):
            raise LoadError(f"the weights lack {self._stem}{suffix}, which their format needs")
        self._unread.remove(suffix)
        tensor = self._read(self._stem + suffix)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(dtype_name, dtypes))
            raise self.error(suffix, f"is {dtype_name(tensor.dtype)}, not {wanted}")
        if not tensor.numel() or (ndims and tensor.ndim not in ndims):
            raise self.misshapen(suffix, tensor)
        return tensor

    def take_shaped(
        self, suffix: str, dtypes: Collection[torch.dtype], shape: Sequence[int]
    ) -> Tensor:
        if (tensor := self.take(suffix, dtypes)).shape != tuple(shape):
            raise self.error(suffix, f"has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def take_scales(
        self, suffix: str, dtypes: Collection[torch.dtype] = FLOATS, ndims: Collection[int] = ()
    ) -> Tensor:
        """Plain bytes are exponents in E8M0."""
        scales = self.take(suffix, dtypes, ndims)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        if not _is_finite(scales):
            raise self.error(suffix, "holds a scale that is not a finite number")
        return scales

    def find_tile(
        self, suffix: str, values: Tensor, shape: Sequence[int], tiles: Iterable[Tile]
    ) -> Tile:
        """The one among a config's `tiles` that these scales have, for a weight of `shape`."""
        if (inputs := shape[-1]) % BLOCK_SIZES[-1]:
            raise self.error(
                suffix, f"is for {inputs} inputs, which is no multiple of {BLOCK_SIZES[-1]}"
            )
        fitting = {tile.size(shape): tile for tile in tiles if tile.fits(values, shape)}
        if len(fitting) != 1:
            raise self.error(
                suffix,
                f"has shape {list(values.shape)}, which fits {'several' if fitting else 'none'} "
                f"of the quantization config's schemes for a weight of {list(shape)}",
            )
        return next(iter(fitting.values()))

    def refuse_unread(self) -> None:
        if self._unread:
            raise self.error(min(self._unread), "does not go with its weight's other tensors")

    def misshapen(self, suffix: str, tensor: Tensor) -> LoadError:
        shape = list(tensor.shape)
        return self.error(suffix, f"has shape {shape}, which does not fit its weight or its config")

    def error(self, suffix: str, fault: str) -> LoadError:
        return LoadError(f"{self._stem}{suffix} {fault}")


def _is_finite(scales: Tensor) -> bool:
    """Floats of 8 bits have no infinity, and are tested as bytes since that is much quicker."""
    if scales.dtype == torch.float8_e8m0fnu:
        return bool(scales.view(torch.uint8).max() < 0xFF)
    if scales.dtype == torch.float8_e4m3fn:
        return bool((scales.view(torch.uint8) & 0x7F).max() < 0x7F)
    return bool(scales.isfinite().all())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse(section: Any, kind: type[_Settings]) -> _Settings:
    try:
        return msgspec.convert(section, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LoadError(f"the quantization config is not valid: {first_line(error)}") from error


def unsupported(subject: str, value: object, supported: Iterable[object] = ()) -> LoadError:
    """`value` comes from the file, so it is quoted and cut short."""
    others = ", ".join(map(str, supported))
    return LoadError(
        f"weights quantized with {subject} {value!r:.60} are not supported"
        + (f" (supported: {others})" if others else "")
    )


def refuse_features(method: str, section: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Each of `keys`, if it is set, changes the answer in a way that no back end follows."""
    for key in keys:
        if section.get(key):
            raise unsupported(f"{method} and", key)


def group_tile(method: str, size: int, multiple: int = SHORTEST_SPAN) -> Tile:
    """A size of -1 stands for all the inputs."""
    if size == -1:
        return PER_CHANNEL
    if size <= 0 or size % multiple:
        raise unsupported(f"{method} in groups of", size, [f"multiples of {multiple}"])
    return Tile(1, size)


def distinct_schemes(schemes: Iterable[_Settings]) -> frozenset[_Settings]:
    if len(distinct := frozenset(schemes)) > MOST_SCHEMES:
        raise LoadError(f"the quantization config has more than {MOST_SCHEMES} different schemes")
    return distinct
