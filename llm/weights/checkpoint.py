"""Finds a model's files, on disk or on the hub, and reads its tensors."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch
from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open

from llm.errors import LoadError, first_line
from llm.weights.quantized import Weight

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as a bare word, or as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class Checkpoint:
    """Fetches the small files at once, and the weights only on request: they may be refused."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.folder = Path(model).expanduser()
        self._commit: str | None = None
        if not self.folder.is_dir():
            if self.folder.exists():
                raise LoadError(f"{model} is a file; give the folder that holds config.json")
            self.folder = self._download(_SMALL_FILES)
        if any(self.folder.glob("openvino*_model.xml")) and not any(
            map(self.has_file, (_SINGLE_FILE, _SHARD_INDEX))
        ):
            raise LoadError(
                f"{model} holds only OpenVINO IR, which hotslot cannot run; give the original "
                "safetensors, which hotslot export fetches"
            )
        self._file_of: dict[str, Path] = {}

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            text = (self.folder / name).read_text(encoding="utf-8-sig")
            return msgspec.convert(json.loads(text, object_hook=_special_float), dict[str, Any])
        except FileNotFoundError:
            raise LoadError(f"{self._model} has no {name}") from None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise LoadError(f"cannot read {name} of {self._model}: {first_line(error)}") from error

    def has_file(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def tensor_names(self) -> Collection[str] | None:
        """None if they cannot be known before the weights are fetched."""
        if self._file_of:
            return self._file_of.keys()
        return self._weight_map().keys() if self.has_file(_SHARD_INDEX) else None

    def fetch_weights(self) -> None:
        names = [_SINGLE_FILE]
        if self.has_file(_SHARD_INDEX):
            names = sorted(set(self._weight_map().values()))
        if self._commit:
            self.folder = self._download(_SMALL_FILES + names)
        for name in names:
            if not self.has_file(name):
                raise LoadError(f"{self._model} has no {name}; only safetensors weights load")
            try:
                with safe_open(self.folder / name, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), self.folder / name)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"cannot read {name} of {self._model}: {error}") from error

    def files(self) -> set[Path]:
        """Those that a load reads, once the weights are fetched."""
        small = (path for pattern in _SMALL_FILES for path in self.folder.glob(pattern))
        return {*small, *self._file_of.values()}

    def is_float32(self) -> bool:
        """Whether all its tensors are."""
        for path in set(self._file_of.values()):
            with safe_open(path, "pt") as file:
                if any(file.get_slice(name).get_dtype() != "F32" for name in file.offset_keys()):
                    return False
        return True

    def read(self, name: str) -> Weight:
        """Maps the file anew each time, so that its pages are released with the tensor."""
        with safe_open(self._file_of[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise LoadError(f"{name} is {tensor.dtype}; quantized checkpoints are not supported")
        return tensor

    def _weight_map(self) -> dict[str, str]:
        weight_map: dict[str, str] = self.read_json(_SHARD_INDEX).get("weight_map", {})
        return weight_map

    def _download(self, patterns: list[str]) -> Path:
        model = self._model
        try:
            # Every file comes from the commit that config.json came from.
            self._commit = self._commit or Path(hf_hub_download(model, "config.json")).parent.name
            chosen: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*"}
            return Path(snapshot_download(model, revision=self._commit, **chosen))
        except GatedRepoError:
            raise LoadError(
                f"{model} is gated: accept its terms at huggingface.co/{model} and set HF_TOKEN"
            ) from None
        except (RepositoryNotFoundError, HFValidationError):
            raise LoadError(
                f"{model} is neither a folder nor a model on huggingface.co "
                "(a private one needs HF_TOKEN)"
            ) from None
        except Exception as error:
            cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else first_line(error)
            raise LoadError(
                f"{model} is not a folder, and downloading it failed: {cause}"
            ) from error
