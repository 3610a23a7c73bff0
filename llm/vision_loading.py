"""Loads a model's vision tower. If that fails, the model still serves text."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from llm.engine.image_encoder import Encode
from llm.errors import LoadError, UnsupportedError, first_line
from llm.frontend.images.reader import ImageReader
from llm.layers.block import declared
from llm.layers.tower import Tower
from llm.media import Embeddings, Tile
from llm.models.config import ModelConfig
from llm.models.vision import describe_vision
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.reader import DeclaredWeights, WeightStore, read_weights
from llm.weights.specs import Matrix, Vector
from llm.weights.tower_source import TowerSource, processor_settings

log = logging.getLogger(__name__)


class TowerRunner(Protocol):
    @property
    def store(self) -> WeightStore: ...

    def encode(self, tiles: list[Tile], is_wanted: Callable[[], bool]) -> Embeddings: ...


@runtime_checkable
class RunsTowers(Protocol):
    """A back end whose decoder takes images."""

    def tower_runner(self, tower: Tower) -> TowerRunner: ...


@dataclass(frozen=True)
class LoadedVision:
    """A model that reads no images has no `encode`, and its `reader` is what its refusals add."""

    reader: ImageReader | str = ""
    encode: Encode | None = None


def load_vision(
    settings: EngineSettings,
    config: ModelConfig,
    checkpoint: Checkpoint,
    tokenizer: Any,
    backend: object,
) -> LoadedVision:
    if not config.has_tower:
        return LoadedVision()
    try:
        return _load(settings, config, checkpoint, tokenizer, backend)
    except UnsupportedError as missing:
        reason = f"hotslot does not support {missing}"
    except Exception as error:  # A processor's settings can make transformers raise anything.
        reason = first_line(error)
    log.warning("%s serves text only, since its tower cannot be loaded: %s", settings.model, reason)
    # Clients have no business with the server's folders.
    reason = reason.replace(str(checkpoint.name), "the model")
    return LoadedVision(f"Its vision tower is not loaded: {reason}.")


def _load(
    settings: EngineSettings,
    config: ModelConfig,
    checkpoint: Checkpoint,
    tokenizer: Any,
    backend: object,
) -> LoadedVision:
    if not isinstance(backend, RunsTowers):
        raise LoadError("only the cpu and torch back ends read images")
    vision = describe_vision(config, partial(processor_settings, checkpoint), tokenizer)
    if (fewest := vision.format.bidirectional_tokens) > settings.max_num_batched_tokens:
        raise LoadError(f"an image needs a max-num-batched-tokens of at least {fewest}")
    runner = backend.tower_runner(vision.tower)
    weights = DeclaredWeights(
        matrices=declared(Matrix, vision.tower),
        vectors=declared(Vector, vision.tower),
        embedding=vision.tower.patch_embedding,
        skipped=(),
    )
    read_weights(weights, TowerSource(checkpoint, vision.modules), runner.store)
    return LoadedVision(ImageReader(vision.format), runner.encode)
