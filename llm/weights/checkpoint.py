"""Opens a model by its name, whatever kind of files it has and wherever they are."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from llm.errors import LoadError
from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.header import PROJECTOR_HEADER_BYTES, parse_header
from llm.weights.gguf.source import GgufSource
from llm.weights.location import ListedGguf, Location, locate
from llm.weights.quantized import Weight
from llm.weights.safetensors_source import SHARD_INDEX, SINGLE_FILE, Content
from llm.weights.source import Source


class Checkpoint:
    """Fetches the small files at once, and the weights only on request: they may be refused.

    A GGUF file holds the config too, so it is fetched as soon as anything is read.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.__setstate__(locate(model, revision))

    def __getstate__(self) -> Location:
        """Another process opens the same files, without asking the hub which they are."""
        return self._location

    def __setstate__(self, location: Location) -> None:
        self._location = location
        self.name = location.name
        self.folder = location.folder
        self.commit = location.snapshot.commit if location.snapshot else None
        self.gguf_file = location.gguf[0] if location.gguf else None  # Within the folder.
        self.projector_file = location.projector()
        self.may_lack_projector = location.may_lack_projector
        self.is_adapter = location.is_adapter
        if self.gguf_file:
            return
        self._safetensors = location.safetensors()
        if any(self.folder.glob("openvino*_model.xml")) and not any(
            map(self.has_file, (SINGLE_FILE, SHARD_INDEX))
        ):
            raise LoadError(
                f"{self.name} holds only OpenVINO IR, which hotslot cannot run; give the original "
                "safetensors, which hotslot export fetches"
            )

    @cached_property
    def _source(self) -> Source:
        if not self.gguf_file:
            return self._safetensors
        self._location.fetch_weights()
        return GgufSource(self.folder / self.gguf_file)

    def fetch_weights(self) -> None:
        self._location.fetch_weights()
        if not self.gguf_file:
            self._safetensors.open_weights()

    def open_projector(self) -> GgufFile:
        """Asks the hub for the header alone. The tensors need `fetch_projector`."""
        assert self.projector_file
        name, snapshot = self.projector_file, self._location.snapshot
        if (path := self.folder / name).is_file() or not snapshot:
            return GgufFile(path)
        start = snapshot.read_start(name, PROJECTOR_HEADER_BYTES)
        return GgufFile(path, parse_header(path, start, snapshot.sizes()[name]))

    def fetch_projector(self) -> Path | None:
        return self._location.fetch_projector()

    def fetch_adapter(self) -> None:
        self._location.fetch_adapter()

    def config(self) -> dict[str, Any]:
        if self.is_adapter:
            raise LoadError(f"{self.name} is a LoRA adapter, but a whole model is needed here")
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
        """Without any projector, which is fetched apart."""
        return self._source.files()

    def stored_bytes(self) -> int | None:
        """The size of the weights' files, fetched or not."""
        return self._location.stored_bytes()

    def unfetched_gguf_sizes(self) -> dict[str, ListedGguf]:
        return self._location.unfetched_gguf_sizes()

    def coded_gguf_bytes(self) -> int | None:
        """What a quantized GGUF model takes if it keeps its codes. None for any other model."""
        return self._source.coded_bytes() if isinstance(self._source, GgufSource) else None

    def is_float32(self) -> bool:
        """Whether all the tensors of a safetensors checkpoint are."""
        return self._safetensors.is_float32()

    def read_json(self, name: str) -> dict[str, Any]:
        return self._safetensors.read_json(name)

    def read_as(self, name: str, kind: type[Content]) -> Content:
        return self._safetensors.read_as(name, kind)

    def has_file(self, name: str) -> bool:
        return not self.gguf_file and self._safetensors.has_file(name)
