"""What every kind of model file offers, in the terms of an unquantized transformers checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from llm.weights.quantized import Weight


class Source(Protocol):
    def config(self) -> dict[str, Any]:
        """What config.json would hold."""

    def generation_config(self) -> dict[str, Any] | None:
        """What generation_config.json would hold, or None if the model states no such thing."""

    def tokenizer(self) -> Any:
        """A transformers tokenizer, with its chat templates."""

    def tensor_names(self) -> Collection[str] | None:
        """The names that `read` takes. None if they are unknown until the weights are fetched."""

    def read(self, name: str) -> Weight:
        """The result may be a view of the mapped file."""

    def files(self) -> set[Path]:
        """The files that a load reads, once the weights are fetched."""
