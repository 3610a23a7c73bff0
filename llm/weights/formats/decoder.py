"""Presents the tensors of a quantized checkpoint as the weights of the unquantized one."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from llm.errors import LoadError
from llm.weights.formats.base import FLOATS, Format, StoredWeight, dtype_name
from llm.weights.quantized import Quantized, Weight

# These tell other engines how to round activations and the KV cache. Ours keep more bits.
_is_for_activations = re.compile(
    r"[._](input|output|activation)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|global_scale|zero_point)$"
    r"|\.(k_proj\.k|v_proj\.v)_bias$"
).search
# The families whose stacks of experts always have their outputs last, even when they are square.
_ALWAYS_TRANSPOSED = ("llama4", "llama4_text", "gpt_oss")


class WeightDecoder:
    """`read_tensor` is not called before `read` is, so the names may come from an index.

    `config` is config.json. Without a format, every tensor must be plain.
    """

    def __init__(
        self,
        stored_format: Format | None,
        stored_names: Collection[str],
        read_tensor: Callable[[str], Tensor],
        config: dict[str, Any],
    ) -> None:
        self._format = stored_format
        self._read_tensor = read_tensor
        self._config = config
        self._suffixes: dict[str, list[str]] = {}  # For each quantized weight.
        self.names: Collection[str] = stored_names
        if stored_format:
            self.names = self._group(stored_format, stored_names)

    def read(self, name: str) -> Weight:
        if not self._format or name not in self._suffixes:
            return self._read_plain(name)
        return self._decode(self._format, name)

    def _group(self, stored_format: Format, stored_names: Collection[str]) -> Collection[str]:
        """Notes the suffixes of each quantized weight, and returns the names of all weights."""
        suffixes = [each for each in (*stored_format.codes, *stored_format.companions) if each]
        plain = []
        for name in stored_names:
            for suffix in filter(name.endswith, suffixes):
                stem = name.removesuffix(suffix)
                if any(stem + each in stored_names for each in stored_format.codes):
                    self._suffixes.setdefault(stem + stored_format.ending, []).append(suffix)
                    break
            else:
                if not _is_for_activations(name):
                    plain.append(name)
        for name in plain:
            if name in self._suffixes:  # Some formats' codes have the unquantized weight's name.
                self._suffixes[name].append(stored_format.ending)
        return dict.fromkeys([*plain, *self._suffixes]).keys()

    def _read_plain(self, name: str) -> Tensor:
        tensor = self._read_tensor(name)
        if tensor.dtype not in FLOATS:
            lacking = "the weights lack its scales" if self._format else "no config says how"
            raise LoadError(f"{name} is quantized to {dtype_name(tensor.dtype)}, but {lacking}")
        return tensor

    def _decode(self, stored_format: Format, name: str) -> Quantized:
        stem = name.removesuffix(stored_format.ending)
        stored = StoredWeight(stem, self._suffixes[name], self._read_tensor, self._is_transposed)
        weight = stored_format.decode(stored)
        stored.refuse_unread()
        return weight

    def _is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        """Qwen3-VL's experts come in both layouts, which the place of the hidden size tells."""
        if len(shape) != 3 or not name.endswith((".gate_up_proj", ".down_proj")):
            return False
        if self._config.get("model_type") in _ALWAYS_TRANSPOSED:
            return True
        hidden = (self._config.get("text_config") or self._config).get("hidden_size")
        _, outputs, inputs = shape
        right, wrong = (outputs, inputs) if name.endswith(".down_proj") else (inputs, outputs)
        return bool(right != hidden == wrong)
