"""Which models one change of the config loads, with which weights, and whether it needs a swap."""

import logging
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from llm.backends.device import Device
from llm.errors import LoadError
from llm.memory.ledger import Ledger
from llm.memory.reservation import Reservation
from llm.memory.swaps import caches_to_resize, needs_swap
from pool.local_model import LocalModel
from pool.pending_model import PendingModel
from pool.settings import ModelSettings
from pool.source import naming

log = logging.getLogger(__name__)

# With these a model takes little more than its weights, and has next to no shapes to compile.
_SMALLEST = {
    "max_model_len": 2,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 1,
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": None,
    "enforce_eager": True,
    "graph_memory_bytes": None,
    "max_graph_capture_tokens": None,
    "language_model_only": True,
    "graph_queue_size": 0,
}


class LoadPlan:
    """Its methods block. It holds no running model, so that those can be freed before `load`."""

    def __init__(self, wanted: Mapping[str, ModelSettings], ledger: Ledger) -> None:
        self.swapped_cards: set[str] = set()  # The models that leave these must do so first.
        self._wanted = wanted
        self._ledger = ledger
        self._pending: dict[str, PendingModel] = {}
        # Each with the bytes of its weights that stay on the card.
        self._way_back: dict[str, tuple[PendingModel, int]] = {}

    def prepare(self, names: Collection[str], running: Mapping[str, LocalModel]) -> None:
        """Refuses all that it can, while the running models serve.

        All have their memory set aside before any loads, so that none takes another's.
        """
        for name in names:
            model = self._wanted[name].model
            log.info("Loading %s", name if name == model else f"{name} from {model}")
            with naming(name, self._wanted):
                self._pending[name] = PendingModel(self._wanted[name], self._ledger)
                self._pending[name].reserve()
        devices = [each.device for each in running.values()]
        devices += [each.device for each in self._pending.values()]
        for card in {each.kind: each for each in devices if each.is_accelerator}.values():
            there = {name: x for name, x in running.items() if x.device.kind == card.kind}
            self._prepare_card(card, there)

    def load(self, is_reload: bool) -> dict[str, LocalModel]:
        loaded = {}
        for name, pending in self._pending.items():
            with naming(name, self._wanted):
                loaded[name] = LocalModel(pending)
                try:
                    loaded[name].try_generating()
                except LoadError as error:
                    if is_reload:
                        raise
                    log.warning("Requests to %s are likely to fail: %s", name, error)
        return loaded

    def give_up(self) -> None:
        """Lets go of all that the new models have put on the card."""
        self._pending.clear()

    def bring_back(self) -> dict[str, LocalModel]:
        """Loads the models that a failed swap took off the card. They had no need of a trial."""
        for name, (old, _) in self._way_back.items():
            if old.device.failure:  # Its processes have ended, and any kept weights with them.
                self._way_back[name] = PendingModel(old.settings, self._ledger, like=old.origin), 0
        for pending, kept_bytes in self._way_back.values():
            with self._ledger.offering(pending.device, kept_bytes):
                pending.reserve()
            pending.keep(pending.weights)
        return {name: LocalModel(pending) for name, (pending, _) in self._way_back.items()}

    def _prepare_card(self, card: Device, running: Mapping[str, LocalModel]) -> None:
        if not (self._new_on(card) or self._ledger.leaving(card)):
            return
        self._keep_weights(card, running)
        resized = caches_to_resize(self._ledger, card, self._reservations(card))
        for account in resized:
            account.is_leaving = True
        for name, local in running.items():
            if local.account in resized:
                log.info("Loading %s again, to change the size of its KV cache", name)
                with naming(name, self._wanted):
                    self._pending[name] = PendingModel(
                        self._wanted[name], self._ledger, like=local.origin
                    )
                    self._pending[name].reserve()
        self._keep_weights(card, running)
        for name, pending in self._new_on(card).items():
            with naming(name, self._wanted):
                pending.reserve().foresee()  # May refuse.
        if not needs_swap(self._ledger, card, self._reservations(card)):
            return
        self.swapped_cards.add(card.kind)
        leaving = {name: local for name, local in running.items() if local.account.is_leaving}
        lost = [name for name, local in leaving.items() if not self._plan_way_back(name, local)]
        if lost:
            self._rehearse(card, lost[0])

    def _new_on(self, card: Device) -> dict[str, PendingModel]:
        return {name: x for name, x in self._pending.items() if x.device.kind == card.kind}

    def _reservations(self, card: Device) -> list[Reservation]:
        return [pending.reserve() for pending in self._new_on(card).values()]

    def _keep_weights(self, card: Device, running: Mapping[str, LocalModel]) -> None:
        """A new model takes over the weights of one that leaves, if they are the same."""
        for name, pending in self._new_on(card).items():
            with naming(name, self._wanted):
                key = pending.prepare().weights_key
            for local in running.values():
                is_donor = local.account.is_leaving and not local.account.given_bytes
                if is_donor and not pending.weights and local.has_weights(key):
                    pending.keep(local.weights, donor=local.account)

    def _plan_way_back(self, name: str, local: LocalModel) -> bool:
        """Whether its files still hold the model as it was loaded."""
        try:
            back = PendingModel(local.settings, self._ledger, like=local.origin)
            is_same = local.has_weights(back.prepare().weights_key)
        except LoadError:
            return False
        if local.account.given_bytes:
            back.weights = local.weights
        # Even other weights in the same files are better than no model.
        self._way_back[name] = back, local.account.given_bytes
        return is_same

    def _rehearse(self, card: Device, lost: str) -> None:
        """Where a model cannot be brought back, the new ones must first run beside it."""
        new = {name: each for name, each in self._new_on(card).items() if not each.weights}
        needed = sum(each.reserve().account.need.weights for each in new.values())
        if needed > max(0, self._ledger.unused(card)):
            raise LoadError(
                f"{lost} must leave the card to make room, and could not be brought back if the "
                "load then failed, since its files have changed or gone: keep them until the new "
                "model serves, or restart"
            )
        for name, pending in new.items():
            with naming(name, self._wanted):
                smallest = replace(pending.settings, **_SMALLEST)
                local = LocalModel(PendingModel(smallest, Ledger(), like=pending.origin))
                local.try_generating()
            if local.has_weights(pending.prepare().weights_key):
                pending.keep(local.weights)
