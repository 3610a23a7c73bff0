"""A model's way through the ledger: its account is opened, its cache planned, its load noted."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

from llm.backends.device import Device
from llm.cache.layout import CacheLayout
from llm.cache.pages import PagePool
from llm.errors import LoadError
from llm.hardware import format_size
from llm.memory.footprint import Estimate
from llm.memory.ledger import Account, Ledger, LiveCache, Need
from llm.memory.refusal import refuse_unless_it_fits
from llm.runner.capacity import Capacity, cache_budget, expected_graph_bytes, plan_capacity
from llm.settings import EngineSettings
from llm.vision_loading import VisionLoader


class Foreseen(NamedTuple):
    """The bytes that a model will take beside its weights and buffers."""

    cache: int
    graphs: float


class Reservation:
    """Making it opens the model's account, or refuses a model that cannot fit.

    `estimate` counts any tower that `vision` has planned. Only a tower that fits is fetched.
    """

    def __init__(
        self,
        settings: EngineSettings,
        estimate: Estimate,
        device: Device,
        ledger: Ledger,
        vision: VisionLoader,
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        text_only = replace(estimate, tower_bytes=0)
        refuse_unless_it_fits(settings, text_only, device, ledger)
        if vision.plan:
            _fetch_tower_if_it_fits(settings, estimate, device, ledger, vision)
        self._estimate = estimate if vision.plan else text_only
        need = self._estimate.need(settings)
        self._utilization_room = _left_by_utilization(settings, need, device)
        if self._utilization_room < sys.maxsize:
            need = _with_cache_within(self._utilization_room, settings, need, device)
        is_mapped = estimate.model.is_mapped and not device.is_accelerator
        self.account = Account(
            model=settings.model,
            device=device,
            need=need,
            mapped_bytes=need.weights if is_mapped else 0,
        )
        ledger.open(self.account)

    def note_no_tower(self) -> None:
        """For a tower that was counted, and then could not be loaded."""
        self.account.note_left_out(self._estimate.tower_bytes)

    def note_kept(self, donor: Account | None) -> None:
        """For weights that are on the card already. They will outlive any `donor`."""
        self.account.kept_bytes = self._estimate.model.weights[self._settings.quantization]
        if donor:
            donor.given_bytes = self.account.kept_bytes

    @property
    def stated_graph_bytes(self) -> int:
        return max(0, self._settings.graph_memory_bytes or 0)

    def foresee(self) -> Foreseen:
        """What `plan` will give on a card, by the estimate. Refuses the sizes that it would."""
        settings, account = self._settings, self.account
        free = self._free_bytes() - account.need.weights + account.kept_bytes
        free = min(free, self._utilization_room)
        cache = cache_budget(
            settings,
            account.need.cache,
            free_bytes=free,
            cache_share=account.device.cache_share,
            allowance=account.allowance,
        )
        return Foreseen(cache=cache, graphs=expected_graph_bytes(settings, free))

    def plan(
        self, layout: CacheLayout, graphs_hold_memory: bool, draft_layout: CacheLayout | None
    ) -> Capacity:
        """Call it once the weights have loaded, so that free memory shows them.

        The layouts and the result are one rank's.
        """
        ranks, draft = self._estimate.model.ranks, self._estimate.draft
        account, device = self.account, self.account.device
        capacity = plan_capacity(
            self._settings,
            layout.together(ranks),
            slots=self._estimate.slots,
            context=self._estimate.context,
            free_bytes=min(self._free_bytes(), self._utilization_room),
            cache_share=device.cache_share,
            allowance=account.allowance,
            graphs_hold_memory=graphs_hold_memory,
            draft_layout=draft_layout.together(draft.ranks) if draft and draft_layout else None,
        )
        return replace(capacity, graph_bytes=capacity.graph_bytes / ranks)

    def note_loaded(
        self, pool: PagePool, layout: CacheLayout, capacity: Capacity, more_buffers: int
    ) -> None:
        """`more_buffers` is what never shrinks: the graphs, and any draft model's cache."""
        settings, ranks = self._settings, self._estimate.model.ranks
        context = layout.sequence_pages(capacity.max_model_len, settings.max_num_batched_tokens)
        cache = LiveCache(
            pool=pool,
            page_bytes=ranks * layout.page_bytes,
            least_pages=capacity.pages if settings.kv_cache_memory_bytes else context,
            most_pages=capacity.pages,
        )
        self.account.note_loaded(cache, ranks * more_buffers)

    def _free_bytes(self) -> int:
        room = self._ledger.room(self.account.device, self.account)
        return room.in_all - room.spare - self.account.mapped_bytes


def _left_by_utilization(settings: EngineSettings, need: Need, device: Device) -> int:
    """The most bytes that gpu-memory-utilization leaves for the KV cache and the graphs."""
    fraction = settings.gpu_memory_utilization
    if not fraction or settings.kv_cache_memory_bytes:  # The size in bytes wins, as in vLLM.
        return sys.maxsize
    allowed = int(fraction * device.total_memory())
    left = allowed - need.weights - need.buffers
    graphs: float = max(0, settings.graph_memory_bytes or 0)
    if device.is_accelerator and not graphs:
        graphs = expected_graph_bytes(settings, max(0, left))
    if allowed < (least := int(need.least + graphs)):
        raise LoadError(
            f"gpu-memory-utilization {fraction} allows {format_size(allowed)}, but the weights, "
            f"buffers, graphs and KV cache need at least {format_size(least)}; raise it, or "
            "leave it out"
        )
    return left


def _with_cache_within(nbytes: int, settings: EngineSettings, need: Need, device: Device) -> Need:
    """If the ledger offered a cache more than it will take, each reload would try to grow it."""
    most = cache_budget(
        settings,
        need.cache,
        free_bytes=nbytes,
        cache_share=device.cache_share,
        allowance=math.inf,
        graphs_hold_memory=device.is_accelerator,
    )
    cache = need.cache._replace(context=min(need.cache.context, most), wanted=most)
    return replace(need, cache=cache)


def _fetch_tower_if_it_fits(
    settings: EngineSettings,
    estimate: Estimate,
    device: Device,
    ledger: Ledger,
    vision: VisionLoader,
) -> None:
    if ledger.room(device).after_restart().holds(estimate.need(settings)):
        # A reload that lacks room only beside the old model fails, and so loses no images.
        refuse_unless_it_fits(settings, estimate, device, ledger)
        vision.fetch()
    else:
        size = format_size(estimate.tower_bytes)
        vision.give_up(f"its {size} do not fit in memory beside the model")
