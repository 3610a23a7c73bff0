"""Gives a GGUF file's tensors their names in transformers, and undoes what conversion changed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llm.errors import LoadError
from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.hyperparameters import Hyperparameters, split_name
from llm.weights.quantized import Quantized, Weight, dense
from llm.weights.specs import OUTPUT_MATRIX

Undo = Callable[[Weight], Weight]

# Each expert gets names of its own. Kimi K2 has 70,000.
_MOST_NAMES = 1 << 19
# Some files hold the towers for images and sound too.
_TOWERS = ("v.", "a.", "mm.")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How one file differs from its checkpoint.

    The tables' keys are GGUF's names without `blk.N.`. One that names a module stands for its
    weight and its bias.
    """

    config: dict[str, Any]
    # A name with `{}` is given to each expert of a stack. None marks a tensor that is left unread.
    names: Mapping[str, str | None]
    undo: Mapping[str, Undo] = field(default_factory=dict)
    has_gated_queries: bool = False  # The queries' matrix has as many rows again for gates.


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a checkpoint's tensor lies in the file."""

    tensor: str
    expert: int | None = None
    rows: slice | None = None
    undo: Undo | None = None

    def read(self, file: GgufFile) -> Weight:
        weight = file.read(self.tensor, self.expert)
        weight = weight if self.rows is None else weight[self.rows]
        try:
            return self.undo(weight) if self.undo else weight
        except _ShapeError:
            shape = list(file.shapes[self.tensor])
            raise LoadError(f"{self.tensor} has shape {shape}, unlike its metadata") from None


def find_origins(given: Hyperparameters, conversion: Conversion) -> dict[str, Origin]:
    """By the checkpoint's names. A tensor that the architecture does not have is refused."""
    origins: dict[str, Origin] = {}
    for tensor in given.shapes:
        layer, stored_name = split_name(tensor)
        is_unused = tensor.startswith(_TOWERS) or layer in range(given.layers, given.blocks)
        if is_unused or tensor in given.tensors_read:
            continue
        for name, rows in _unfused(given, conversion, layer, stored_name):
            key, suffix = (name, "") if name in conversion.names else _split_suffix(name)
            if key not in conversion.names:
                raise LoadError(f"the tensor {tensor} is not supported")
            if (target := conversion.names[key]) is None:
                continue
            root = "model." if layer is None else f"model.layers.{layer}."
            target = ("" if target == OUTPUT_MATRIX and layer is None else root) + target + suffix
            undo = conversion.undo.get(name) or conversion.undo.get(key)
            room = _MOST_NAMES - len(origins)
            for expert in _experts(given, tensor, room) if "{}" in target else [None]:
                origin = Origin(tensor=tensor, expert=expert, rows=rows, undo=undo)
                if (other := origins.setdefault(target.format(expert), origin)) is not origin:
                    raise LoadError(f"{other.tensor} and {tensor} hold the same weights")
    return origins


def _split_suffix(name: str) -> tuple[str, str]:
    module, _, suffix = name.rpartition(".")
    return (module, f".{suffix}") if suffix in ("weight", "bias") else (name, "")


def _experts(given: Hyperparameters, tensor: str, most: int) -> range:
    shape, count = given.shapes[tensor], given.size("expert_count")
    if count > most:
        raise LoadError(f"its experts have more than {_MOST_NAMES:,} tensors")
    if len(shape) != (2 if tensor.endswith(".bias") else 3) or shape[0] != count:
        raise LoadError(f"{tensor} has shape {list(shape)}, but there are {count} experts")
    return range(count)


def _unfused(
    given: Hyperparameters, conversion: Conversion, layer: int | None, name: str
) -> Iterator[tuple[str, slice | None]]:
    """The matrices that a converter may have joined by rows, or else the tensor as it is."""

    def shape(name: str) -> tuple[int, ...]:
        return given.shapes.get(f"blk.{layer}.{name}", ())

    module, suffix = _split_suffix(name)
    widths: dict[str, int] = {}
    if module == "attn_qkv" and (output := shape("attn_output.weight")):
        queries = output[-1] * (2 if conversion.has_gated_queries else 1)
        keys = (shape(name)[0] - queries) // 2
        widths = {"attn_q": queries, "attn_k": keys, "attn_v": shape(name)[0] - queries - keys}
    elif module == "attn_qkv_gate" and (output := shape("ssm_out.weight")):
        widths = {"attn_qkv": shape(name)[0] - output[-1], "attn_gate": output[-1]}
    elif module == "ssm_beta_alpha" and shape(name):
        widths = _halves("ssm_beta", "ssm_alpha", shape(name)[0])
    elif module == "ffn_gate_up_exps" and len(shape(name)) > 1:
        widths = _halves("ffn_gate_exps", "ffn_up_exps", shape(name)[1])
    if not widths:
        yield name, None
    start = 0
    for part, width in widths.items():
        yield part + suffix, slice(start, start + width)
        start += width


def _halves(first: str, second: str, rows: int) -> dict[str, int]:
    return {first: rows // 2, second: rows - rows // 2}


class _ShapeError(Exception):
    """A tensor's shape rules out what was to be undone."""


def rows_from(order: Tensor) -> Undo:
    """For a tensor that was stored as `original[order]`."""
    inverse = order.argsort()

    def undo(weight: Weight) -> Weight:
        if weight.shape[0] != len(order):
            raise _ShapeError
        return weight[inverse]

    return undo


def columns_from(order: Tensor) -> Undo:
    """For a matrix that was stored as `original[:, order]`. Its blocks stay as they are."""

    def undo(weight: Weight) -> Weight:
        if weight.shape[-1] != len(order):
            raise _ShapeError
        if isinstance(weight, Quantized):
            return replace(weight, input_order=order)
        return weight[..., order.argsort()]

    return undo


def in_turn(first: Undo, second: Undo) -> Undo:
    return lambda weight: second(first(weight))


def minus_one(weight: Weight) -> Tensor:
    """Where transformers adds one to a norm's weights, GGUF stores the sum."""
    return dense(weight).float() - 1


def log_of_rates(weight: Weight) -> Tensor:
    """GGUF stores -exp(A_log)."""
    return torch.log(-dense(weight).float()).flatten()


def flattened(weight: Weight) -> Tensor:
    return dense(weight).flatten()


def depthwise(weight: Weight) -> Tensor:
    """GGUF drops a depthwise convolution's one input channel."""
    return dense(weight).unsqueeze(1)
