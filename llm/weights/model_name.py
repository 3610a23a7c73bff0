"""Reads a model's name: a GGUF file, or a folder or a repository with an optional `:QUANT`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

from llm.errors import LoadError
from llm.weights.gguf_names import DEFAULT_QUANT, choose_gguf, gguf_models, splits_of, with_quant

_GGUF_MAGIC = b"GGUF"


class ModelName(NamedTuple):
    place: str  # A path or a repository's id, as it was written.
    quant: str | None
    path: Path | None  # None for a repository.

    @classmethod
    def parse(cls, model: str) -> Self:
        """A path that exists is taken whole, even with a colon in it."""
        place, _, quant = model.rpartition(":")
        if (path := _existing(model)) or not (place and quant):
            return cls(model, None, path)
        return cls(place, quant, _existing(place))

    def __str__(self) -> str:
        return f"{self.place}:{self.quant}" if self.quant else self.place

    def gguf_among(self, names: Collection[str]) -> list[str]:
        """The files of the GGUF model that this name means. Empty if it means safetensors."""
        models = gguf_models(names)
        if not self.quant:
            has_safetensors = any(n.endswith(".safetensors") and "/" not in n for n in names)
            if not models or (has_safetensors and "config.json" in names):
                return []
            if not self.path:
                return splits_of((with_quant(models, DEFAULT_QUANT) or models)[0])
        return splits_of(choose_gguf(models, self.place, self.quant))

    def local_gguf(self) -> list[Path]:
        """The same for a path. A folder may keep each quant in a folder of its own."""
        assert self.path
        try:
            if self.path.is_dir():
                paths = (*self.path.glob("*"), *self.path.glob("*/*"))
                names = {path.relative_to(self.path).as_posix() for path in paths}
                return [self.path / name for name in self.gguf_among(names)]
            if self.quant:
                raise LoadError(f"{self.place} is one file, so leave out :{self.quant}")
            if not _is_gguf(self.path):
                raise LoadError(
                    f"{self.place} is a file, but not GGUF; give the folder that holds config.json"
                )
        except OSError as error:
            raise LoadError(f"cannot read {self.place}: {error.strerror}") from error
        return [self.path.with_name(name) for name in splits_of(self.path.name)]


def _existing(text: str) -> Path | None:
    # Path's own methods raise on an unknown user, or on a name that is too long.
    path = os.path.expanduser(text)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def _is_gguf(path: Path) -> bool:
    """Ollama's files are named by their hash."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
