"""Loads a model's vision tower. If that fails, the model still serves text."""

import logging
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from transformers import AutoConfig

from llm.engine.image_encoder import Encode
from llm.errors import LoadError, UnsupportedError, first_line
from llm.frontend.images.reader import ImageReader
from llm.layers.block import declared
from llm.layers.tower import Tower
from llm.media import Embeddings, Tile
from llm.models.config import ModelConfig
from llm.models.tower_builder import TowerBuilder
from llm.models.vision import describe_vision, find_tower
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.gguf.projector import Projector
from llm.weights.reader import DeclaredWeights, Tensors, WeightStore, read_weights
from llm.weights.specs import Matrix, Vector
from llm.weights.tower_source import TowerSource, processor_settings

log = logging.getLogger(__name__)


class TowerRunner(Protocol):
    @property
    def store(self) -> WeightStore: ...

    def encode(self, tiles: list[Tile], is_wanted: Callable[[], bool]) -> Embeddings: ...


@runtime_checkable
class RunsTowers(Protocol):
    def add_tower(self, tower: Tower) -> TowerRunner:
        """From now on the back end's decoder takes this tower's embeddings."""


class VisionLoader:
    """Without a tower there is no `encode`, and `reader` is what the model's refusals add."""

    def __init__(
        self, settings: EngineSettings, config: ModelConfig, checkpoint: Checkpoint, tokenizer: Any
    ) -> None:
        self.reader: ImageReader | str = ""
        self.encode: Encode | None = None
        self.facts: dict[str, str] = {}
        self._settings = settings
        self._config = config
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer

    def load(self, backend: object) -> None:
        """Call it before the cache is sized and the graphs are captured."""
        projector, model = self._checkpoint.projector_file, self._settings.model
        has_tower = projector or getattr(self._config.whole, "vision_config", None)
        if not has_tower or self._config.pooling:
            return
        try:
            self._load(backend)
            self.facts["Images"] = f"read by the tower in {projector or 'the checkpoint'}"
            return
        except UnsupportedError as missing:
            reason = f"hotslot does not support {missing}"
        except Exception as error:  # A processor's settings can make transformers raise anything.
            reason = first_line(error)
        log.warning("%s serves text only, since its tower cannot be loaded: %s", model, reason)
        # Clients have no business with the server's folders.
        reason = reason.replace(f"{self._checkpoint.folder}/", "").replace(model, "the model")
        self.reader = f"Its vision tower is not loaded: {reason}."

    def _load(self, backend: object) -> None:
        if not isinstance(backend, RunsTowers):
            raise LoadError("only the cpu and torch back ends read images")
        build, tensors = self._open()
        tower, image_format, modules = describe_vision(build)
        if (fewest := image_format.bidirectional_tokens) > self._settings.max_num_batched_tokens:
            raise LoadError(f"an image needs a max-num-batched-tokens of at least {fewest}")
        runner = backend.add_tower(tower)
        weights = DeclaredWeights(
            matrices=declared(Matrix, tower),
            vectors=declared(Vector, tower),
            embedding=tower.patch_embedding,
            skipped=(),
        )
        read_weights(weights, TowerSource(tensors, modules), runner.store)
        self.reader, self.encode = ImageReader(image_format), runner.encode

    def _open(self) -> tuple[TowerBuilder, Tensors]:
        checkpoint, text, tokenizer = self._checkpoint, self._config.text, self._tokenizer
        if not checkpoint.projector_file:
            find_tower(self._config.model_type)  # That is the better reason, if both are missing.
            processor = processor_settings(checkpoint)
            return TowerBuilder(self._config.whole, text, processor, tokenizer), checkpoint
        projector = Projector(checkpoint.fetch_projector(), text, tokenizer)
        whole = AutoConfig.for_model(**projector.config)
        return TowerBuilder(whole, text, projector.processor, tokenizer), projector
