"""Notes which options of a config a family has read, so that none is silently ignored."""

import re
from dataclasses import fields
from typing import Any

from llm.errors import LoadError

# These steer only training or transformers' own output. Biases are read where they are stored,
# and the rest is handled for all families alike.
_HANDLED = re.compile(
    "dropout|pdrop|initializer|aux_loss|jitter|^output_|_token_id$|^(attention|mlp)_bias$|"
    "^(transformers_version|architectures|return_dict|dtype|chunk_size_feed_forward|id2label|"
    "label2id|problem_type|use_cache|pretraining_tp|tie_word_embeddings|max_position_embeddings)$"
)
# These are divided by, or count something that a model cannot do without.
_NEVER_ZERO = re.compile(
    "(heads|group|groups|_dim|chunk_size|floor_scale|_scaling|_scalar|softcapping|sparse_step)$"
)


class Options:
    """Reads like the transformers config that it wraps."""

    def __init__(self, config: Any, is_tied: bool) -> None:
        self.unwrapped = config  # Reads through this are not noted.
        self.is_tied = is_tied
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.ignore(name)
        value = getattr(self.unwrapped, name)
        if type(value) in (int, float) and (value < 0 or (not value and _NEVER_ZERO.search(name))):
            raise LoadError(f"config.json is not valid: {name} is {value}")
        return value

    def for_layer(self, index: int) -> "Options":
        """The config with one layer's own values. What is read from it counts as read here."""
        layer = Options(self.per_layer_config[index], self.is_tied)
        layer._read = self._read
        return layer

    def ignore(self, *names: str) -> None:
        """Declares options that cannot change this model's answers."""
        self._read.update(self.unwrapped.attribute_map.get(name, name) for name in names)

    def unread(self) -> dict[str, Any]:
        """The options that nobody has read, and that are not at the architecture's default."""
        config, aliases = self.unwrapped, self.unwrapped.attribute_map
        names = [
            field.name
            for field in fields(config)
            if aliases.get(field.name, field.name) not in self._read
            and not _HANDLED.search(field.name)
        ]
        default = type(config)() if names else None
        values = {name: getattr(config, name, None) for name in names}
        return {n: value for n, value in values.items() if value != getattr(default, n, None)}
