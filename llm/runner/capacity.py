"""How many slots, cache pages, tokens of context and bytes of graphs a model gets."""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from llm.cache.group import RESUME_POINTS
from llm.cache.layout import CacheLayout
from llm.errors import LoadError
from llm.settings import EngineSettings
from llm.step import DRAFTING_STEP_TOKENS

log = logging.getLogger(__name__)

SLOTS_PER_THREAD = 16
MAX_DEFAULT_SLOTS = 256
DEFAULT_TOKENS_PER_SLOT = 2048
DEFAULT_SNAPSHOTS_PER_SLOT = 2 * RESUME_POINTS  # Those of a prompt and those of its reply.
DEFAULT_GRAPH_SHARE = 0.1
# A draft model's steps are small, so its graphs need only a small part of the budget.
DRAFT_STEP_TOKENS = 256
DRAFT_GRAPH_SHARE = 1 / 8


@dataclass(frozen=True, kw_only=True)
class Capacity:
    pages: int
    max_model_len: int
    graph_bytes: float


class CacheDemand(NamedTuple):
    """The bytes of KV cache that a model cannot do without, and those that it has a use for."""

    least: int
    context: int  # For one whole context.
    wanted: int


def slot_ceiling(
    settings: EngineSettings, hardware_threads: int, is_accelerator: bool = False
) -> int:
    fitting = MAX_DEFAULT_SLOTS if is_accelerator else SLOTS_PER_THREAD * hardware_threads
    return settings.max_num_seqs or min(fitting, MAX_DEFAULT_SLOTS)


def graph_budget(settings: EngineSettings, free_bytes: int) -> float:
    if settings.enforce_eager:
        return 0
    if settings.graph_memory_bytes is None:
        return int(free_bytes * DEFAULT_GRAPH_SHARE)
    if settings.graph_memory_bytes > free_bytes:
        raise _too_much("graph-memory-bytes", settings.graph_memory_bytes, free_bytes)
    return math.inf if settings.graph_memory_bytes < 0 else settings.graph_memory_bytes


def expected_graph_bytes(settings: EngineSettings, free_bytes: int) -> float:
    """Graphs without a limit are taken to need the default one."""
    budget = graph_budget(settings, free_bytes)
    return budget if budget < math.inf else free_bytes * DEFAULT_GRAPH_SHARE


def cache_budget(
    settings: EngineSettings,
    demand: CacheDemand,
    *,
    free_bytes: int,
    cache_share: float,
    allowance: float,
    graphs_hold_memory: bool = True,
) -> int:
    if given := settings.kv_cache_memory_bytes:
        left = free_bytes - max(0, settings.graph_memory_bytes or 0)
        if given > left:
            raise _too_much("kv-cache-memory-bytes", given, left)
        return given
    for_graphs = expected_graph_bytes(settings, free_bytes) if graphs_hold_memory else 0
    share = int(free_bytes - for_graphs) * cache_share
    return int(max(min(demand.least, free_bytes), min(demand.wanted, share, allowance)))


def context_length(settings: EngineSettings, default: int, limit: int) -> int:
    if settings.max_model_len and settings.max_model_len > limit:
        raise LoadError(
            f"max-model-len is {settings.max_model_len}, but the model's limit is {limit}"
        )
    return settings.max_model_len or default


def cache_demand(
    settings: EngineSettings,
    layout: CacheLayout,
    *,
    slots: int,
    context: int,
    draft_layout: CacheLayout | None = None,
) -> CacheDemand:
    if not layout.groups:
        return CacheDemand(least=0, context=0, wanted=0)
    page_bytes = _page_bytes(settings, layout, draft_layout, context)

    def sequence_bytes(tokens: int) -> int:
        return layout.sequence_pages(tokens, settings.max_num_batched_tokens) * page_bytes

    whole = sequence_bytes(context)
    if given := settings.kv_cache_memory_bytes:
        return CacheDemand(least=given, context=whole, wanted=given)
    snapshots = slots * DEFAULT_SNAPSHOTS_PER_SLOT * layout.state_pages * page_bytes
    return CacheDemand(
        # A context that nobody asked for is cut to fit.
        least=whole if settings.max_model_len else sequence_bytes(1),
        context=whole,
        wanted=max(whole, slots * sequence_bytes(DEFAULT_TOKENS_PER_SLOT)) + snapshots,
    )


def plan_capacity(
    settings: EngineSettings,
    layout: CacheLayout,
    *,
    slots: int,
    context: int,
    free_bytes: int,
    cache_share: float,
    allowance: float = math.inf,
    graphs_hold_memory: bool = True,
    draft_layout: CacheLayout | None = None,
) -> Capacity:
    """Sizes the cache so that one whole context fits, and the oldest request can always finish.

    `allowance` is a default cache's part where models share the memory. With a draft model,
    `split_off_draft` then gives that model the bytes that were set aside.
    """
    page_bytes = _page_bytes(settings, layout, draft_layout, context)
    demand = cache_demand(settings, layout, slots=slots, context=context, draft_layout=draft_layout)
    graph_bytes, step_tokens = graph_budget(settings, free_bytes), settings.max_num_batched_tokens
    if not layout.groups:
        return Capacity(pages=0, max_model_len=context, graph_bytes=graph_bytes)
    nbytes = cache_budget(
        settings,
        demand,
        free_bytes=free_bytes,
        cache_share=cache_share,
        allowance=allowance,
        graphs_hold_memory=graphs_hold_memory,
    )
    pages = nbytes // page_bytes
    held = layout.longest_sequence(pages, step_tokens, context)
    if held < context:
        needed = demand.context
        if settings.max_model_len or not held:
            raise cache_too_small(held, context, needed)
        log.warning(
            "The context is cut to the %d tokens that the KV cache holds; "
            "all %d need --kv-cache-memory-bytes %d",
            held,
            context,
            needed,
        )
    return Capacity(pages=pages, max_model_len=held, graph_bytes=graph_bytes)


def split_off_draft(
    settings: EngineSettings,
    planned: Capacity,
    layout: CacheLayout,
    draft_layout: CacheLayout,
    *,
    context: int,
    draft_context: int,
) -> tuple[Capacity, Capacity]:
    """The served model's capacity and the draft model's, which together keep to the budgets."""
    draft_bytes = planned.pages * _draft_bytes_per_page(settings, layout, draft_layout, context)
    pages = draft_bytes // draft_layout.page_bytes
    longest = min(planned.max_model_len, draft_context)
    if not (held := draft_layout.longest_sequence(pages, DRAFT_STEP_TOKENS, longest)):
        raise LoadError("the KV cache has no room for draft-model: raise kv-cache-memory-bytes")
    graph_bytes = planned.graph_bytes
    return (
        replace(planned, graph_bytes=graph_bytes * (1 - DRAFT_GRAPH_SHARE)),
        Capacity(pages=pages, max_model_len=held, graph_bytes=graph_bytes * DRAFT_GRAPH_SHARE),
    )


def _page_bytes(
    settings: EngineSettings, layout: CacheLayout, draft_layout: CacheLayout | None, context: int
) -> int:
    """A page, with the part of the draft model's cache that goes with it."""
    if not draft_layout:
        return layout.page_bytes
    return layout.page_bytes + _draft_bytes_per_page(settings, layout, draft_layout, context)


def _draft_bytes_per_page(
    settings: EngineSettings, layout: CacheLayout, draft_layout: CacheLayout, context: int
) -> int:
    """The two caches share their budget in the ratio of what a typical text needs in each."""
    tokens = min(context, DEFAULT_TOKENS_PER_SLOT)
    draft_pages = draft_layout.sequence_pages(tokens, DRAFT_STEP_TOKENS)
    draft_pages += DRAFTING_STEP_TOKENS * draft_layout.state_pages  # A state for each guess.
    pages = layout.sequence_pages(tokens, settings.max_num_batched_tokens)
    return math.ceil(draft_pages * draft_layout.page_bytes / pages)


def cache_too_small(held: int, context: int, needed: int) -> LoadError:
    return LoadError(
        f"the KV cache holds {held} tokens, but a context of {context} needs {needed} bytes: "
        "raise kv-cache-memory-bytes or lower max-model-len"
    )


def _too_much(flag: str, asked: int, free_bytes: int) -> LoadError:
    return LoadError(
        f"{flag} is {asked / 2**20:,.1f} MiB, but only {free_bytes / 2**20:,.1f} MiB are free"
    )
