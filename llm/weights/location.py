"""Decides which files a model's name stands for, on disk or in which commit on the hub."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, is_offline_mode

from llm.errors import LoadError
from llm.weights.gguf_names import (
    gguf_models,
    listed_quants,
    projector_beside,
    projector_for,
    quant_choices,
    splits_of,
)
from llm.weights.hub import Snapshot, cached_snapshots, current_snapshot
from llm.weights.hub_cache import RepoCache
from llm.weights.model_name import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelName
from llm.weights.safetensors_source import SHARD_INDEX, SINGLE_FILE, SMALL_FILES, SafetensorsSource

log = logging.getLogger(__name__)

# A cache that transformers filled has these, where the repository has them, and few of the others.
_FILES_THAT_MATTER = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    ADAPTER_CONFIG,
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)


class ListedGguf(NamedTuple):
    quant: str  # What picks it, after the colon.
    nbytes: int


@dataclass(frozen=True)
class Location:
    name: ModelName
    folder: Path
    gguf: list[str]  # The model's GGUF files within the folder. Empty for safetensors.
    snapshot: Snapshot | None = None
    # It was in the cache, so it must start even if its projector cannot be downloaded.
    may_lack_projector: bool = False

    @property
    def is_adapter(self) -> bool:
        """Whether it is a LoRA adapter. One that lies beside a whole model is ignored."""
        names = self.snapshot.names if self.snapshot else [x.name for x in self.folder.glob("*")]
        return ADAPTER_CONFIG in names and not (self.gguf or {SINGLE_FILE, SHARD_INDEX} & {*names})

    def safetensors(self) -> SafetensorsSource:
        on_hub = self.snapshot.names if self.snapshot else ()
        return SafetensorsSource(self.folder, str(self.name), on_hub)

    def fetch_small_files(self) -> None:
        if self.snapshot and not self.gguf:
            self.snapshot.fetch(list(filter(_is_small, self.snapshot.names)))

    def fetch_weights(self) -> None:
        if self.snapshot:
            self.snapshot.fetch(self._weight_files())

    def projector(self) -> str | None:
        """The file of a GGUF model's vision tower, within the folder. It may not be here yet."""
        if not self.gguf:
            return None
        if not self.snapshot:
            return projector_beside(self.folder / self.gguf[0])
        return projector_for(self.gguf[0], self.snapshot.names)

    def fetch_projector(self) -> Path | None:
        """None for a model that has no such file."""
        if (name := self.projector()) and self.snapshot:
            self.snapshot.fetch([name])
        return self.folder / name if name else None

    def fetch_adapter(self) -> None:
        if self.snapshot:
            self.snapshot.fetch([ADAPTER_WEIGHTS])

    def stored_bytes(self) -> int | None:
        """Of the weights' files. None if one is missing, which the load will report."""
        paths = [self.folder / name for name in self._weight_files()]
        if all(path.is_file() for path in paths):
            return sum(path.stat().st_size for path in paths)
        sizes = self.snapshot.sizes() if self.snapshot else {}
        return sum(sizes.get(name, 0) for name in self._weight_files()) or None

    def unfetched_gguf_sizes(self) -> dict[str, ListedGguf]:
        """Every GGUF model of the repository, by its first file. Empty once this is here."""
        if not self.snapshot or self.is_fetched():
            return {}
        sizes, models = self.snapshot.sizes(), gguf_models(self.snapshot.names)
        return {
            splits_of(name)[0]: ListedGguf(quant, sum(sizes.get(x, 0) for x in splits_of(name)))
            for name, quant in quant_choices(models).items()
        }

    def is_fetched(self) -> bool:
        assert self.snapshot
        small = [] if self.gguf else [n for n in _FILES_THAT_MATTER if n in self.snapshot.names]
        return all((self.folder / name).is_file() for name in small + self._weight_files())

    def _weight_files(self) -> list[str]:
        if self.is_adapter:
            return [ADAPTER_WEIGHTS]
        return self.gguf or self.safetensors().weight_files()


def locate(model: str, revision: str | None) -> Location:
    name = ModelName.parse(model)
    if not name.path:
        return _locate_on_hub(name, revision or constants.DEFAULT_REVISION)
    if revision:
        raise LoadError(f"revision applies to a model on the hub, but {name.place} is a local path")
    gguf = name.local_gguf()
    return Location(name, gguf[0].parent if gguf else name.path, [path.name for path in gguf])


def _locate_on_hub(name: ModelName, revision: str) -> Location:
    """The revision's current commit, or a cached one if that cannot be had."""
    snapshots = cached_snapshots(name.place, revision)
    cached = _first_fetched(name, snapshots)
    try:
        snapshot = current_snapshot(name.place, revision)
        location = _within(name, snapshot)
        location.fetch_small_files()
        # A failure later would be too late to go back, since the config would have been read.
        if cached:
            location.fetch_weights()
            if (projector := cached.projector()) and (cached.folder / projector).is_file():
                location.fetch_projector()  # A new commit must not take its images away.
    except LoadError as error:
        if not cached:
            raise LoadError(f"{error}{_cached_quants(snapshots)}") from error
        if not (is_offline_mode() and RepoCache(name.place).is_at(revision, cached.folder.name)):
            log.warning("Using the cached commit %s: %s", cached.folder.name, error)
        location = cached
    else:
        RepoCache(name.place).set_ref(revision, snapshot.commit)
    log.info("%s is at commit %s", name.place, location.folder.name)
    if location.gguf and not name.quant:
        log.info("Chose %s; %s:QUANT names another file", location.gguf[0], name.place)
    return replace(location, may_lack_projector=cached is not None)


def _within(name: ModelName, snapshot: Snapshot) -> Location:
    return Location(name, snapshot.folder, name.gguf_among(snapshot.names), snapshot)


def _first_fetched(name: ModelName, snapshots: list[Snapshot]) -> Location | None:
    for snapshot in snapshots:
        with suppress(LoadError):  # This commit may lack the quant.
            if (location := _within(name, snapshot)).is_fetched():
                return location
    return None


def _cached_quants(snapshots: list[Snapshot]) -> str:
    """Tells a user who is offline what could be served instead."""
    models = gguf_models(n for x in snapshots for n in x.names if (x.folder / n).is_file())
    return f"; the cache has {listed_quants(models)}" if models and is_offline_mode() else ""


def _is_small(name: str) -> bool:
    depth = name.count("/")
    return any(fnmatchcase(name, each) and each.count("/") == depth for each in SMALL_FILES)
