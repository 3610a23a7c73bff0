"""Finds a model's files, on disk or on the hub, and opens them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from llm.errors import LoadError
from llm.weights.hub import Snapshot
from llm.weights.quantized import Weight
from llm.weights.safetensors_source import SHARD_INDEX, SINGLE_FILE, SMALL_FILES, SafetensorsSource


class Checkpoint:
    """Fetches the small files at once, and the weights only on request: they may be refused."""

    def __init__(self, model: str) -> None:
        self.folder = Path(model).expanduser()
        self._snapshot: Snapshot | None = None
        if not self.folder.is_dir():
            if self.folder.exists():
                raise LoadError(f"{model} is a file; give the folder that holds config.json")
            self._snapshot = Snapshot(model)
            self.folder = self._snapshot.download([*SMALL_FILES])
        self._source = SafetensorsSource(self.folder, model)
        if any(self.folder.glob("openvino*_model.xml")) and not any(
            map(self.has_file, (SINGLE_FILE, SHARD_INDEX))
        ):
            raise LoadError(
                f"{model} holds only OpenVINO IR, which hotslot cannot run; give the original "
                "safetensors, which hotslot export fetches"
            )

    def fetch_weights(self) -> None:
        if self._snapshot:
            self._snapshot.download([*SMALL_FILES, *self._source.weight_files()])
        self._source.open_weights()

    def config(self) -> dict[str, Any]:
        return self._source.config()

    def generation_config(self) -> dict[str, Any] | None:
        return self._source.generation_config()

    def tokenizer(self) -> Any:
        return self._source.tokenizer()

    def tensor_names(self) -> Collection[str] | None:
        return self._source.tensor_names()

    def read(self, name: str) -> Weight:
        return self._source.read(name)

    def files(self) -> set[Path]:
        return self._source.files()

    def is_float32(self) -> bool:
        return self._source.is_float32()

    def read_json(self, name: str) -> dict[str, Any]:
        return self._source.read_json(name)

    def has_file(self, name: str) -> bool:
        return self._source.has_file(name)
