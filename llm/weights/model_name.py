"""Reads a model's name: a GGUF file, or a folder or a repository with an optional `:QUANT`."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from llm.errors import LoadError
from llm.weights.gguf_names import choose_gguf, default_gguf, gguf_models, splits_of

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_GGUF_MAGIC = b"GGUF"
# A repository's page, one of its files, or Ollama's name for it.
_LINK = re.compile(
    r"(?:https?://)?(?:hf|huggingface)\.co/(?P<repo>[^/]+/[^/:?]+)"
    r"(?:(?::|/resolve/main/|/blob/main/)(?P<quant>[^?]+)|/tree/main|/?)(?:\?.*)?"
)


class ModelName(NamedTuple):
    place: str  # A path or a repository's id, as it was written.
    quant: str | None
    path: Path | None  # None for a repository.

    @classmethod
    def parse(cls, model: str) -> Self:
        """A path that exists is taken whole, even with a colon in it."""
        if path := _existing(model):
            return cls(model, None, path)
        if link := _LINK.fullmatch(model):
            return cls(link["repo"], link["quant"] and unquote(link["quant"]), None)
        place, _, quant = model.rpartition(":")
        if not (place and quant) or quant.startswith("//"):
            return cls(model, None, None)
        return cls(place, quant, _existing(place))

    def __str__(self) -> str:
        return f"{self.place}:{self.quant}" if self.quant else self.place

    def gguf_among(self, names: Collection[str]) -> list[str]:
        """The files of the GGUF model that this name means. Empty if it means safetensors."""
        models = gguf_models(names)
        if not self.quant:
            has_safetensors = any(n.endswith(".safetensors") and "/" not in n for n in names)
            if not models or (has_safetensors and {"config.json", ADAPTER_CONFIG} & {*names}):
                return []
            if not self.path:
                return splits_of(default_gguf(models))
        return splits_of(choose_gguf(models, self.place, self.quant))

    def local_gguf(self) -> list[Path]:
        """The same for a path. A folder may keep each quant in a folder of its own."""
        assert self.path
        try:
            if self.path.is_dir():
                paths = (*self.path.glob("*"), *self.path.glob("*/*"))
                names = {path.relative_to(self.path).as_posix() for path in paths}
                if not (
                    (gguf := self.gguf_among(names)) or names & {"config.json", ADAPTER_CONFIG}
                ):
                    raise LoadError(
                        f"{self.place} has no config.json, and no GGUF file in it or one level down"
                    )
                return [self.path / name for name in gguf]
            if not self.path.exists():
                raise LoadError(f"{self.place} is a broken link to {self.path.readlink()}")
            if self.quant:
                raise LoadError(f"{self.place} is one file, so leave out :{self.quant}")
            if not _is_gguf(self.path):
                raise LoadError(
                    f"{self.place} is a file, but not GGUF; for safetensors, give their folder"
                )
        except OSError as error:
            raise LoadError(f"cannot read {self.place}: {error.strerror}") from error
        return [self.path.with_name(name) for name in splits_of(self.path.name)]


def _existing(text: str) -> Path | None:
    # Path's own methods raise on an unknown user, or on a name that is too long.
    path = os.path.expanduser(text)  # noqa: PTH111
    return Path(path) if os.path.lexists(path) else None


def _is_gguf(path: Path) -> bool:
    """Ollama's files are named by their hash."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
