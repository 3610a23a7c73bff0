"""Reads the metadata that describes a model, and notes which keys were read."""

import re
from collections import defaultdict
from typing import Annotated, Any

import msgspec

from llm.errors import LoadError
from llm.weights.gguf.file import GgufFile
from llm.weights.quantized import dense

MOST_LAYERS = 1024
MOST_WIDTH = 1 << 17
LONGEST_CONTEXT = (1 << 31) - 1
_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)")
_Number = Annotated[float, msgspec.Meta(ge=0, le=3.4e38)]

# Left unread, these cannot change an answer.
_HARMLESS = re.compile(
    # The tensors' own names and shapes tell the same, and they are checked.
    r"vocab_size|(expert_(shared_)?)?feed_forward_length|expert_(shared_|used_)?count"
    r"|attention\.(head_count_kv|value_length(_swa)?|recurrent_layers)|full_attention_interval"
    r"|interleave_moe_layer_step|ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)"
    # These are for images, or only say how the model was trained.
    r"|rope\.section_order|n_deepstack_layers|deepstack_mapping"
    r"|rope\.scaling\.(finetuned|original_context_length)|(vision|audio|mm)\..*"
)
# These lie outside the architecture's keys, and say that the weights were rotated.
_ROTATED_WEIGHTS = "prism.hadamard."


def split_name(tensor: str) -> tuple[int | None, str]:
    """A tensor's layer, if it has one, and its name within that layer."""
    match = _LAYER_TENSOR.fullmatch(tensor)
    return (int(match[1]), match[2]) if match else (None, tensor)


class Hyperparameters:
    """A `key` is given without the architecture's prefix. One with no `default` is required."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.architecture = architecture
        self.shapes = file.shapes
        self.tensors_read: set[str] = set()  # The config takes their place.
        self._file = file
        self._unread = {
            key for key in file.metadata if key.startswith((f"{architecture}.", _ROTATED_WEIGHTS))
        }
        self._layers_with: dict[str, set[int]] = defaultdict(set)
        for layer, name in map(split_name, file.shapes):
            if layer is not None:
                self._layers_with[name].add(layer)
        # The last blocks may be multi-token prediction heads.
        self.blocks = self.count("block_count", least=1, most=MOST_LAYERS)
        self.layers = self.blocks - self.count("nextn_predict_layers", 0, most=self.blocks - 1)
        if absent := set(range(self.layers)).difference(*self._layers_with.values()):
            raise LoadError(f"it has {self.layers} layers, but no tensors for layer {min(absent)}")

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """`kind` is a type that msgspec can check."""
        name = f"{self.architecture}.{key}"
        self._unread.discard(name)
        if name not in self._file.metadata:
            if default is None:
                raise LoadError(f"its metadata lacks {name}")
            return default
        try:
            return msgspec.convert(self._file.metadata[name], kind)
        except msgspec.ValidationError as error:
            raise self.refusal(key, f"is not valid: {error}") from None

    def count(self, key: str, default: int | None = None, *, least: int = 0, most: int) -> int:
        return int(self.get(key, Annotated[int, msgspec.Meta(ge=least, le=most)], default))

    def number(self, key: str, default: float | None = None) -> float:
        """As in llama.cpp, zero stands for a value that is not set."""
        if value := self.get(key, _Number, default) or default:
            return float(value)
        if default is None:
            raise self.refusal(key, "is not valid")
        return default

    def sizes(self, key: str, default: int | None = None, times: int = 1) -> list[int]:
        """Each layer's value. The model has `times` as many of what it counts."""
        size = Annotated[int, msgspec.Meta(ge=0, le=MOST_WIDTH // times)]
        value = self.get(key, size | list[size], default)
        return self._for_each_layer(key, [value] * self.layers if type(value) is int else value)

    def size(self, key: str, default: int | None = None, times: int = 1) -> int:
        """The value that all layers share, apart from those that have zero."""
        values = set(self.sizes(key, default, times)) - {0}
        if len(values) > 1:
            raise self.refusal(key, "differs between layers, which is not supported")
        if not values and default is None:
            raise self.refusal(key, "is not valid")
        return values.pop() if values else default or 0

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. A `period` sets them in all but the last layer of each period."""
        value = self.get(key, Annotated[int, msgspec.Meta(ge=0)] | list[bool | int], period)
        if isinstance(value, list):
            return [bool(each) for each in self._for_each_layer(key, value)]
        return [not value or (layer + 1) % value != 0 for layer in range(self.layers)]

    def require(self, key: str, *allowed: object) -> None:
        """Refuses any other value of a key that may be left out."""
        if self.get(key, Any, allowed[0]) not in allowed:
            raise self.refusal(key, "is not supported")

    def ignore(self, *prefixes: str) -> None:
        """Declares keys that cannot change this architecture's answers."""
        names = tuple(f"{self.architecture}.{prefix}" for prefix in prefixes)
        self._unread = {name for name in self._unread if not name.startswith(names)}

    def refusal(self, key: str, reason: str) -> LoadError:
        name = f"{self.architecture}.{key}"
        return LoadError(f"{name} = {self._file.metadata.get(name)!r:.80} {reason}")

    def refuse_embedder(self) -> None:
        """llama.cpp's 0 and -1 mean that a model does not pool."""
        if self.get("pooling_type", int, 0) > 0:
            reason = "marks an embedder or a reranker, and those load only from safetensors"
            raise self.refusal("pooling_type", reason)

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            is_harmless = _HARMLESS.fullmatch(name.removeprefix(f"{self.architecture}."))
            if not is_harmless and (value := self._file.metadata[name]):
                raise LoadError(f"{name} = {value!r:.80} is not supported")

    def layers_with(self, name: str) -> list[bool]:
        """For each layer, whether it has this tensor."""
        return [layer in self._layers_with[name] for layer in range(self.layers)]

    def has(self, name: str) -> bool:
        """Whether the model, or any of its layers, has this tensor."""
        return name in self.shapes or any(self.layers_with(name))

    def rows(self, name: str) -> int:
        if len(self.shapes.get(name, ())) != 2:
            raise LoadError(f"it lacks the matrix {name}")
        return self.shapes[name][0]

    def factors(self, name: str, count: int) -> list[float]:
        """A tensor of positive numbers that a config would hold as a list."""
        self.tensors_read.add(name)
        if self.shapes.get(name) == (count,):
            values = dense(self._file.read(name)).float()
            if (values > 0).all():
                return values.tolist()
        raise LoadError(f"{name} does not hold {count} positive numbers")

    def _for_each_layer(self, key: str, values: list[int]) -> list[int]:
        if len(values) not in (self.layers, self.blocks):
            raise self.refusal(key, f"does not have one value for each of {self.layers} layers")
        return values[: self.layers]
