"""Loads a model's LoRA adapters into its back end, at the start and at a reload."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from llm.backends.device import Device
from llm.errors import LoadError
from llm.hardware import format_size
from llm.layers.network import Network
from llm.memory.ledger import Ledger
from llm.runner.backend import Backend
from llm.step import OWN_ADAPTER, Adapter, AdapterWeights
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.source import StoredAdapter, open_adapter, read_adapter
from llm.weights.lora.updates import Update, check_fit, updates_of
from llm.weights.reader import DeclaredWeights, read_stored_parts

_BYTES_A_PARAMETER = 2


class CheckedAdapter(NamedTuple):
    checkpoint: Checkpoint
    digest: str
    least_bytes: int


# Puts adapters for a base model on the device, in whichever process has that.
Pack = Callable[[Checkpoint, Mapping[str, CheckedAdapter]], list[AdapterWeights]]


class AdapterLoader:
    """Making one refuses all that can be refused without the base model's weights.

    `own` is the adapter that is served in place of a model. Requests that name none get it.
    """

    def __init__(
        self,
        paths: Mapping[str, str],
        *,
        own: Checkpoint | None,
        base: Checkpoint,
        decoder: Network | None,
        device: Device,
        ledger: Ledger,
    ) -> None:
        if not decoder:
            raise LoadError("this model runs on the transformers back end, which has no LoRA")
        if not decoder.weights.head:
            raise LoadError("only a model that generates text can have LoRA adapters")
        self._own = own
        self._base = base
        self._weights = decoder.weights
        self._device = device
        self._ledger = ledger
        self._first = self._check_all(paths)
        self.least_bytes = sum(each.least_bytes for each in self._first.values())

    def load(self, pack: Pack) -> dict[str, Adapter]:
        return self._load(self._first, pack)

    def reload(
        self, paths: Mapping[str, str], pack: Pack, present: Mapping[str, Adapter]
    ) -> dict[str, Adapter]:
        """Keeps the `present` adapters that are unchanged, and loads the rest beside them."""
        checked = self._check_all(paths)
        digests = {adapter.digest for adapter in present.values()}
        new = {name: each for name, each in checked.items() if each.digest not in digests}
        needed = sum(each.least_bytes for each in new.values())
        if needed > (free := max(0, self._ledger.room(self._device).for_weights)):
            raise LoadError(
                f"the new adapters need {format_size(needed)}, but only {format_size(free)} of "
                "memory are left beside the served models"
            )
        adapters = {**present, **self._load(new, pack)}
        return {name: adapters[name] for name in checked}

    def _check_all(self, paths: Mapping[str, str]) -> dict[str, CheckedAdapter]:
        checked = {}
        if self._own:
            with _naming(OWN_ADAPTER):
                checked[OWN_ADAPTER] = self._check(OWN_ADAPTER, self._own)
        for name, path in paths.items():
            with _naming(name):
                checked[name] = self._check(name, open_adapter(path))
        return checked

    def _check(self, name: str, checkpoint: Checkpoint) -> CheckedAdapter:
        check_fit(stored := read_adapter(checkpoint), self._weights)
        parameters = sum(each.down.numel() + each.up.numel() for each in stored.modules.values())
        return CheckedAdapter(checkpoint, _digest(name, stored), parameters * _BYTES_A_PARAMETER)

    def _load(self, checked: Mapping[str, CheckedAdapter], pack: Pack) -> dict[str, Adapter]:
        loaded = pack(self._base, checked)
        return {
            name: Adapter(each.digest, weights)
            for (name, each), weights in zip(checked.items(), loaded, strict=True)
        }


def pack_adapters(
    adapters: Mapping[str, CheckedAdapter],
    backend: Backend[Any],
    weights: DeclaredWeights,
    base: Checkpoint,
) -> list[AdapterWeights]:
    def updates(name: str, checked: CheckedAdapter) -> Iterator[Update]:
        """Reads the file again when the back end asks, so that only one at a time is in memory."""
        with _naming(name):
            if _digest(name, stored := read_adapter(checked.checkpoint)) != checked.digest:
                raise LoadError("its files changed while it was loading")
            yield from updates_of(stored, weights, partial(read_stored_parts, weights, base))

    return backend.load_adapters([updates(*each) for each in adapters.items()])


def describe_adapters(adapters: Mapping[str, Adapter]) -> str:
    sizes = {name or "its own": each.weights.nbytes for name, each in adapters.items()}
    return ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.items()) or "none"


def _digest(name: str, stored: StoredAdapter) -> str:
    return hashlib.sha256(f"{stored.digest} {name}".encode()).hexdigest()


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        subject = "the adapter" if name == OWN_ADAPTER else f"the adapter {name}"
        raise LoadError(f"{subject}: {error}") from error
