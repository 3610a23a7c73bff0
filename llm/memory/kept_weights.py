"""Weights that stay on a card from one load of a model to the next."""

from pathlib import Path
from typing import Any, NamedTuple

from llm.errors import LoadError
from llm.models.config import ModelConfig
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.pooling_config import PoolingConfig
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix, Vector

# The settings that decide in which form, and where, a checkpoint's weights are held.
WEIGHT_SETTINGS = ("backend", "dtype", "quantization", "runner", "tensor_parallel_size")


class WeightsKey(NamedTuple):
    """Two loads with equal keys hold equal weights."""

    device: str
    settings: tuple[object, ...]
    config: dict[str, Any]
    pooling: PoolingConfig | None  # It decides which head is read.
    files: list[tuple[Path, int, int]]  # With the size and the time of the last change.


def weights_key(
    settings: EngineSettings, device: str, checkpoint: Checkpoint, config: ModelConfig
) -> WeightsKey:
    """The checkpoint's weights must have been fetched."""
    paths = [path for path in checkpoint.files() if path.suffix in (".safetensors", ".gguf")]
    try:
        stats = {path.resolve(): path.stat() for path in paths}
    except OSError as error:
        raise LoadError(f"cannot read the weights of {settings.model}: {error}") from error
    return WeightsKey(
        device=device,
        settings=tuple(getattr(settings, name) for name in WEIGHT_SETTINGS),
        config=checkpoint.config(),
        pooling=config.pooling,
        files=sorted((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()),
    )


class KeptWeights:
    """A loaded decoder's weights, without its adapters and cache. They live as long as this."""

    def __init__(self, weights: DeclaredWeights, description: str) -> None:
        self.description = description  # The back end's, which names their format.
        self._data = [spec.data for spec in _specs(weights)]

    def lend(self, weights: DeclaredWeights) -> None:
        """Gives them to another decoder of the same config, whose back end then reads none."""
        for spec, data in zip(_specs(weights), self._data, strict=True):
            spec.data = data


def _specs(weights: DeclaredWeights) -> list[Matrix | Vector]:
    return [*weights.matrices, *weights.vectors]
