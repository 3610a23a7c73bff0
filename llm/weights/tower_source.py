"""Reads a checkpoint's vision tower, and its processor's settings."""

from collections.abc import Collection
from typing import Any

from llm.weights.checkpoint import Checkpoint
from llm.weights.quantized import Weight
from llm.weights.reader import Tensors


def processor_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Newer checkpoints keep them in the file of the whole processor."""
    name = "processor_config.json"
    nested = (
        checkpoint.read_json(name).get("image_processor") if checkpoint.has_file(name) else None
    )
    return nested if isinstance(nested, dict) else checkpoint.read_json("preprocessor_config.json")


class TowerSource:
    """The tensors of some modules, under one name whichever version of transformers saved them."""

    def __init__(self, checkpoint: Tensors, modules: tuple[str, ...]) -> None:
        self._checkpoint = checkpoint
        stored = {_usual_name(name): name for name in checkpoint.tensor_names() or ()}
        self._stored = {name: each for name, each in stored.items() if name.startswith(modules)}

    def tensor_names(self) -> Collection[str]:
        return self._stored.keys()

    def read(self, name: str) -> Weight:
        return self._checkpoint.read(self._stored[name])


def _usual_name(name: str) -> str:
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
