"""Makes a GGUF file look like the transformers checkpoint that it was converted from."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from llm.errors import LoadError
from llm.weights.gguf.architectures import ARCHITECTURES
from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.generation import generation_config
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import find_origins
from llm.weights.gguf.tokenizer import build_tokenizer
from llm.weights.gguf.types import FLOATS
from llm.weights.quantized import Weight

_NOT_MODELS = {
    "adapter": "a LoRA adapter in GGUF, which is not supported; give --lora-modules PEFT's files",
    "mmproj": "a multimodal projector (mmproj); give the model's own file",
    "imatrix": "an importance matrix; give the model's own file",
}


class GgufSource:
    """Refuses at once a file with an architecture, a key or a tensor that it cannot honour."""

    def __init__(self, path: Path) -> None:
        self._file = file = GgufFile(path)
        try:
            given = Hyperparameters(file, _architecture(file.metadata))
            given.refuse_embedder()
            conversion = ARCHITECTURES[given.architecture](given)
            given.refuse_unread()
            self._origins = find_origins(given, conversion)
        except LoadError as error:
            raise LoadError(f"cannot load {path.name}: {error}") from None
        self._config = conversion.config

    def config(self) -> dict[str, Any]:
        """What config.json would hold."""
        return deepcopy(self._config)  # transformers edits what it is given.

    def generation_config(self) -> dict[str, Any] | None:
        return generation_config(self._file.metadata)

    def tokenizer(self) -> Any:
        return build_tokenizer(self._file.metadata)

    def tensor_names(self) -> Collection[str]:
        return self._origins.keys()

    def read(self, name: str) -> Weight:
        return self._origins[name].read(self._file)

    def coded_bytes(self) -> int | None:
        """What the tensors that are read take in memory. None if they are all floats."""
        tensors = {origin.tensor for origin in self._origins.values()}
        if all(self._file.types[name] in FLOATS for name in tensors):
            return None
        return sum(map(self._file.loaded_bytes, tensors))

    def files(self) -> set[Path]:
        return set(self._file.paths)


def _architecture(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    # Older projectors state no type.
    kind = "mmproj" if name == "clip" else str(metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise LoadError(f"it is {_NOT_MODELS[kind]}")
    if name is None:
        raise LoadError("its metadata lacks general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise LoadError(f"the architecture {name!r:.80} is not supported in GGUF files")
    return name
