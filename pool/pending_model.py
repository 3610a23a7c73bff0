"""A model on its way from its settings to its device."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from llm.errors import LoadError
from llm.hardware import usable_threads
from llm.loading import Frontend, Model, load_model, read_frontend
from llm.memory.kept_weights import WeightsKey, weights_key
from llm.memory.ledger import Account, Ledger
from llm.memory.reservation import Reservation
from llm.ranks.device import open_device
from llm.runner.capacity import slot_ceiling
from llm.runner.sampling.logits_processor import Factory, is_reusable, load_factory
from llm.runner_loading import RunnerLoader, check_size_early
from pool.settings import ModelSettings
from pool.sizing import PoolSize, size_pool


class Origin(NamedTuple):
    """With its settings, what it takes to load a model again just as it is."""

    commit: str | None
    frontend: Frontend
    weights_key: WeightsKey


class PendingModel:
    """Each of `reserve`, `prepare` and `load` may refuse it. Only `load` touches the device."""

    def __init__(self, settings: ModelSettings, ledger: Ledger, like: Origin | None = None) -> None:
        """With `like`, it gets that earlier load's commit and frontend."""
        self.settings = settings
        if not like:
            check_size_early(settings)
        self.device = open_device(settings)
        # The engine has a row for every slot that the pool may ever have, so that it can grow.
        self._ceiling = slot_ceiling(settings, usable_threads(), self.device.is_accelerator)
        processor = settings.logits_processor
        self._factory = load_factory(processor) if processor else None
        self.size = pool_size(settings, self._ceiling, self._factory)
        pinned = replace(settings, revision=like.commit) if like else settings
        self._loader = RunnerLoader(pinned, self.device, ledger=ledger)
        self._frontend = like.frontend if like else None
        self.origin: Origin | None = None  # Set once it is prepared.
        self.weights: object = None  # Those that are on the card for it.

    def reserve(self) -> Reservation:
        """Sets its memory aside, once."""
        return self._loader.reserve(self._ceiling)

    def prepare(self) -> Origin:
        """Reads its small files and downloads its weights, once. For a model on a card."""
        if not self.origin:
            loader, settings = self._loader, self.settings
            self._frontend = self._frontend or read_frontend(loader, self._factory)
            loader.fetch()
            self.origin = Origin(
                commit=(loader.own_adapter or loader.checkpoint).commit,
                frontend=self._frontend,
                weights_key=weights_key(
                    settings, self.device.kind, loader.checkpoint, loader.config
                ),
            )
        return self.origin

    def keep(self, weights: object, donor: Account | None = None) -> None:
        """It will use these weights, which must have its key. A `donor` holds them now."""
        if weights:
            self.weights = weights
            self.reserve().note_kept(donor)

    def load(self) -> Model:
        self.reserve()
        if self.device.is_accelerator:
            self.prepare()
        loader = self._loader
        loader.weights = self.weights
        model = load_model(
            self.settings, self.device, self._ceiling, self._factory, loader, self._frontend
        )
        self.weights = loader.weights
        return model


def pool_size(settings: ModelSettings, ceiling: int, factory: Factory | None) -> PoolSize:
    has_single_use_hook = factory is not None and not is_reusable(factory)
    size = size_pool(settings.graph_queue_size, ceiling, os.environ, has_single_use_hook)
    if size.pooled and settings.trust_request_chat_template:
        raise LoadError("trust-request-chat-template needs --graph-queue-size 0")
    return size
