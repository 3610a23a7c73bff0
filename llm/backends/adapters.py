"""Loads a model's LoRA adapters into its back end, at the start and at a reload."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from llm.backends.device import Device
from llm.errors import LoadError
from llm.layers.decoder import Decoder
from llm.runner.backend import Backend
from llm.step import OWN_ADAPTER, Adapter
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.source import StoredAdapter, open_adapter, read_adapter
from llm.weights.lora.updates import Update, check_fit, updates_of
from llm.weights.reader import read_stored_parts


class CheckedAdapter(NamedTuple):
    checkpoint: Checkpoint
    digest: str


class AdapterLoader:
    """`own` is the adapter that is served in place of a model. Requests that name none get it."""

    def __init__(
        self, base: Checkpoint, decoder: Decoder | None, device: Device, own: Checkpoint | None
    ) -> None:
        if not decoder:
            raise LoadError("this model runs on the transformers back end, which has no LoRA")
        self._base = base
        self._weights = decoder.weights
        self._device = device
        self._own = own

    def check(self, paths: Mapping[str, str]) -> dict[str, CheckedAdapter]:
        """Refuses all that can be refused without the base model's weights."""
        checked = {OWN_ADAPTER: self._checked(OWN_ADAPTER, self._own)} if self._own else {}
        for name, path in paths.items():
            with _naming(name):
                checkpoint = open_adapter(path)
            checked[name] = self._checked(name, checkpoint)
        return checked

    def load(
        self,
        checked: Mapping[str, CheckedAdapter],
        backend: Backend[Any],
        present: Mapping[str, Adapter],
    ) -> dict[str, Adapter]:
        """Keeps each of the `present` adapters whose files are still the same."""
        by_digest = {adapter.digest: adapter for adapter in present.values()}
        new = {name: each for name, each in checked.items() if each.digest not in by_digest}
        with self._device.holding("the adapters"):
            loaded = backend.load_adapters([self._updates(*each) for each in new.items()])
        for (_, digest), weights in zip(new.values(), loaded, strict=True):
            by_digest[digest] = Adapter(digest, weights)
        return {name: by_digest[each.digest] for name, each in checked.items()}

    def _checked(self, name: str, checkpoint: Checkpoint) -> CheckedAdapter:
        with _naming(name):
            check_fit(stored := read_adapter(checkpoint), self._weights)
        return CheckedAdapter(checkpoint, _digest(name, stored))

    def _updates(self, name: str, checked: CheckedAdapter) -> Iterator[Update]:
        """Reads the file again when the back end asks, so that only one at a time is in memory."""
        with _naming(name):
            if _digest(name, stored := read_adapter(checked.checkpoint)) != checked.digest:
                raise LoadError("its files changed while it was loading")
            read_base = partial(read_stored_parts, self._weights, self._base)
            yield from updates_of(stored, self._weights, read_base)


def _digest(name: str, stored: StoredAdapter) -> str:
    return hashlib.sha256(f"{stored.digest} {name}".encode()).hexdigest()


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        subject = "the adapter" if name == OWN_ADAPTER else f"the adapter {name}"
        raise LoadError(f"{subject}: {error}") from error
