"""Reads adapter_config.json, and refuses by name each kind of adapter that cannot be served."""

import math
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from llm.errors import LoadError
from llm.weights.model_name import ADAPTER_CONFIG

MAX_RANK = 512

Rank = Annotated[int, Meta(ge=1, le=MAX_RANK)]
Value = TypeVar("Value")

# Any other option must be off, so that one from a newer PEFT is never silently ignored.
_WITHOUT_EFFECT = {
    # The stored tensors say which modules are adapted.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "ensure_weight_tying",
    # These matter only in training, or only together with an option that is refused.
    "lora_dropout",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "fan_in_fan_out",
    "inference_mode",
    "runtime_config",
    "auto_mapping",
    "peft_version",
}
_ACCEPTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # The other ways to start, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_ADVICE = "merge the adapter into its model with PEFT's merge_and_unload, and serve that"


class LoraConfig(Struct, frozen=True, kw_only=True):
    """The defaults are PEFT's. A `module` is its whole name in the transformers model."""

    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_config(options: dict[str, Any]) -> LoraConfig:
    for name, accepted in _ACCEPTED_VALUES.items():
        if name in options and options[name] not in accepted:
            raise unsupported(f"{name} = {options[name]!r}")
    known = {*LoraConfig.__struct_fields__, *_ACCEPTED_VALUES, *_WITHOUT_EFFECT}
    if unknown := [name for name, value in options.items() if value and name not in known]:
        raise unsupported(" and ".join(unknown))
    try:
        return msgspec.convert(options, LoraConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"{ADAPTER_CONFIG} is not valid: {error}") from error


def unsupported(feature: str) -> LoadError:
    return LoadError(f"{feature} cannot be served; {_ADVICE}")


def _first_match(patterns: dict[str, Value] | None, module: str, default: Value) -> Value:
    """As in PEFT, a pattern must match the module's name from the start or a dot to the end."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise LoadError(f"{ADAPTER_CONFIG} has a bad pattern {pattern!r}: {error}") from error
    return default
