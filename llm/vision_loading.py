"""Loads a model's vision tower. A model whose tower cannot run still serves text."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from transformers import AutoConfig

from llm.backends.select import Selection
from llm.engine.image_encoder import Encode
from llm.errors import DownloadError, LoadError, UnsupportedError, first_line
from llm.frontend.images.reader import ImageReader
from llm.layers.block import declared
from llm.layers.tower import Tower
from llm.media import Embeddings, Tile
from llm.models.config import ModelConfig
from llm.models.tower_builder import TowerBuilder
from llm.models.vision import Vision, describe_vision, find_tower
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


class TowerPlan(NamedTuple):
    """All that is known of a tower before its weights are fetched."""

    vision: Vision
    weights: DeclaredWeights
    tensors: Tensors
    processor: dict[str, Any]  # Its settings.


def load_tower(plan: TowerPlan, backend: object) -> Encode:
    assert isinstance(backend, RunsTowers)
    runner = backend.add_tower(plan.vision.tower)
    read_weights(plan.weights, TowerSource(plan.tensors, plan.vision.modules), runner.store)
    return runner.encode


class VisionLoader:
    """Call `describe`, `fetch` and `load` in turn. Each of them may give the tower up."""

    def __init__(
        self,
        settings: EngineSettings,
        config: ModelConfig,
        checkpoint: Checkpoint,
        selection: Selection,
    ) -> None:
        self.plan: TowerPlan | None = None
        self.projector: Path | None = None  # A GGUF model's, once it is on disk.
        self.reader: ImageReader | None = None
        self.encode: Encode | None = None
        self.why_text_only = ""  # For clients, if the model has a tower that is not loaded.
        self.facts: dict[str, str] = {}
        self._settings = settings
        self._config = config
        self._checkpoint = checkpoint
        self._selection = selection

    def describe(self, tokenizer: Callable[[], Any]) -> None:
        """Makes the plan, if the model has a tower that can run."""
        whole = self._config.whole
        has_tower = self._checkpoint.projector_file or getattr(whole, "vision_config", None)
        if not has_tower or self._config.pooling:
            return
        if self._settings.language_model_only:
            self._note_text_only("language-model-only is set")
            return
        with self._giving_up_if_unfit():
            try:
                self.plan = self.make_plan(tokenizer)
            except (LoadError, MemoryError):
                raise
            except Exception as error:  # Odd settings can make transformers raise anything.
                raise LoadError(f"its settings are not valid: {first_line(error)}") from error

    def fetch(self) -> None:
        if self.plan:
            with self._giving_up_if_unfit():
                self.projector = self._checkpoint.fetch_projector()

    def load(self, read: Callable[[Checkpoint, TowerPlan], Encode]) -> None:
        """Call it before the cache is sized and the graphs are captured."""
        if not (plan := self.plan):
            return
        with self._giving_up_if_unfit():
            self.encode = read(self._checkpoint, plan)
            self.reader = ImageReader(plan.vision.format)
            place = self._checkpoint.projector_file or "the checkpoint"
            self.facts["Images"] = f"read by the tower in {place}"

    def give_up(self, reason: str) -> None:
        model = self._settings.model
        log.warning("%s serves text only, since its tower cannot be loaded: %s", model, reason)
        # Clients have no business with the server's folders.
        reason = reason.replace(f"{self._checkpoint.folder}/", "").replace(model, "the model")
        self._note_text_only(reason)

    def _note_text_only(self, reason: str) -> None:
        self.plan = self.projector = None
        self.why_text_only = f"Its vision tower is not loaded: {reason}."
        self.facts["Images"] = f"not read: {reason}"

    @contextmanager
    def _giving_up_if_unfit(self) -> Iterator[None]:
        """Only for what is wrong with the model's files. A fault that may pass fails the load."""
        try:
            yield
        except DownloadError as error:
            if not self._checkpoint.may_lack_projector:
                name = self._checkpoint.projector_file
                raise LoadError(f"{error}; --language-model-only does without {name}") from error
            self.give_up(str(error))
        except UnsupportedError as missing:
            self.give_up(f"hotslot does not support {missing}")
        except LoadError as error:
            self.give_up(str(error))

    def make_plan(self, tokenizer: Callable[[], Any]) -> TowerPlan:
        if not self._selection.runs_towers:
            raise LoadError("only the cpu and torch back ends read images")
        checkpoint, text = self._checkpoint, self._config.text
        tensors: Tensors
        if checkpoint.projector_file:
            tensors = projector = Projector(checkpoint.open_projector(), text, tokenizer())
            whole, processor = AutoConfig.for_model(**projector.config), projector.processor
        else:
            find_tower(self._config.model_type)  # That is the better reason, if both are missing.
            tensors, whole = checkpoint, self._config.whole
            processor = processor_settings(checkpoint)
        vision = describe_vision(TowerBuilder(whole, text, processor, tokenizer()))
        if (fewest := vision.format.bidirectional_tokens) > self._settings.max_num_batched_tokens:
            raise LoadError(f"an image needs a max-num-batched-tokens of at least {fewest}")
        weights = DeclaredWeights(
            matrices=declared(Matrix, vision.tower),
            vectors=declared(Vector, vision.tower),
            embedding=vision.tower.patch_embedding,
            skipped=(),
        )
        return TowerPlan(vision=vision, weights=weights, tensors=tensors, processor=processor)
