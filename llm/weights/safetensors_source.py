"""Reads a model from a folder in transformers' layout: config.json and safetensors files."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from llm.errors import LoadError, first_line
from llm.weights.formats.decoder import WeightDecoder
from llm.weights.formats.detect import find_section, pick_format
from llm.weights.quantized import Weight
from llm.weights.tokenizer import load_tokenizer

Content = TypeVar("Content")

SMALL_FILES = (
    "*.json",
    "*.jinja",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "additional_chat_templates/*.jinja",
    "*_Pooling/config.json",
)
SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_BYTES_OF_ONE_MAPPING = 32 << 20


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as a bare word, or as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class SafetensorsSource:
    """A `Source` that needs only the small files until `open_weights` is called.

    `model` names it in messages. `on_hub` lists its repository, whose weights may not be here yet.
    """

    def __init__(self, folder: Path, model: str, on_hub: Collection[str] = ()) -> None:
        self._folder = folder
        self._model = model
        # As in transformers, a single file wins over an index, which a merge may have left behind.
        has_single_file = self.has_file(SINGLE_FILE) or SINGLE_FILE in on_hub
        self._is_sharded = self.has_file(SHARD_INDEX) and not has_single_file
        self._file_of: dict[str, Path] = {}
        self._decoder: WeightDecoder | None = None  # Made once the weights are open.
        self._mapped: dict[Path, Any] = {}  # At most one file.
        self._mapped_bytes = 0

    def config(self) -> dict[str, Any]:
        """Refuses an unknown format. A known one is under `quantization_config`, at the top."""
        config = self.read_json("config.json")
        if not (section := find_section(config, self.has_file, self.read_json)):
            return config
        pick_format(section)
        return config | {"quantization_config": section}

    def generation_config(self) -> dict[str, Any] | None:
        name = "generation_config.json"
        return self.read_json(name) if self.has_file(name) else None

    def tokenizer(self) -> Any:
        return load_tokenizer(self._folder)

    def tensor_names(self) -> Collection[str] | None:
        if self._decoder:
            return self._decoder.names
        return self._decoder_for(self._weight_map()).names if self._is_sharded else None

    def read(self, name: str) -> Weight:
        assert self._decoder, "the weights are not open"
        return self._decoder.read(name)

    def files(self) -> set[Path]:
        small = (path for pattern in SMALL_FILES for path in self._folder.glob(pattern))
        return {*small, *self._file_of.values()}

    def weight_files(self) -> list[str]:
        """The names of the files that `open_weights` needs."""
        return sorted(set(self._weight_map().values())) if self._is_sharded else [SINGLE_FILE]

    def open_weights(self) -> None:
        for name in self.weight_files():
            if not self.has_file(name):
                raise LoadError(
                    f"{self._model} has no {name}; only safetensors and GGUF weights load"
                )
            try:
                with safe_open(self._folder / name, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), self._folder / name)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"cannot read {name} of {self._model}: {error}") from error
        self._decoder = self._decoder_for(self._file_of)

    def is_float32(self) -> bool:
        """Whether all its tensors are."""
        for path in set(self._file_of.values()):
            with safe_open(path, "pt") as file:
                if any(file.get_slice(name).get_dtype() != "F32" for name in file.offset_keys()):
                    return False
        return True

    def read_json(self, name: str) -> dict[str, Any]:
        return self.read_as(name, dict[str, Any])

    def read_as(self, name: str, kind: type[Content]) -> Content:
        try:
            text = (self._folder / name).read_text(encoding="utf-8-sig")
            return msgspec.convert(json.loads(text, object_hook=_special_float), kind)
        except FileNotFoundError:
            raise LoadError(f"{self._model} has no {name}") from None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise LoadError(f"cannot read {name} of {self._model}: {first_line(error)}") from error

    def has_file(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def _decoder_for(self, stored_names: Collection[str]) -> WeightDecoder:
        config = self.config()
        section = config.get("quantization_config")
        stored_format = pick_format(section) if section else None
        return WeightDecoder(stored_format, stored_names, self._read_tensor, config)

    def _read_tensor(self, name: str) -> torch.Tensor:
        """A mapping keeps the pages that were read, but each new one parses the whole header."""
        path = self._file_of[name]
        try:
            if path not in self._mapped:
                self._mapped, self._mapped_bytes = {path: safe_open(path, "pt")}, 0
            tensor: torch.Tensor = self._mapped[path].get_tensor(name)
        except SafetensorError as error:
            raise LoadError(f"cannot read {name} of {self._model}: {first_line(error)}") from error
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _BYTES_OF_ONE_MAPPING:
            self._mapped = {}
        return tensor

    def _weight_map(self) -> dict[str, str]:
        try:
            return msgspec.convert(self.read_json(SHARD_INDEX).get("weight_map"), dict[str, str])
        except msgspec.ValidationError as error:
            raise LoadError(f"{SHARD_INDEX} of {self._model} has no valid weight_map") from error
