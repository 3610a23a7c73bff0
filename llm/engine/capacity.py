"""How many rows, KV blocks, tokens of context and bytes of graphs an engine gets."""

import logging
import math
from dataclasses import dataclass

from llm.errors import LoadError
from llm.settings import EngineSettings
from llm.step import BLOCK_TOKENS, blocks_for

log = logging.getLogger(__name__)

ROWS_PER_THREAD = 16
MAX_DEFAULT_ROWS = 256
DEFAULT_TOKENS_PER_ROW = 2048
DEFAULT_GRAPH_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    blocks: int
    max_model_len: int
    graph_bytes: float


def row_ceiling(settings: EngineSettings, hardware_threads: int, on_card: bool = False) -> int:
    fitting = MAX_DEFAULT_ROWS if on_card else ROWS_PER_THREAD * hardware_threads
    return settings.max_num_seqs or min(fitting, MAX_DEFAULT_ROWS)


def graph_budget(settings: EngineSettings, free_bytes: int) -> float:
    if settings.enforce_eager:
        return 0
    if settings.graph_memory_bytes is None:
        return int(free_bytes * DEFAULT_GRAPH_SHARE)
    if settings.graph_memory_bytes > free_bytes:
        raise _too_much("graph-memory-bytes", settings.graph_memory_bytes, free_bytes)
    return math.inf if settings.graph_memory_bytes < 0 else settings.graph_memory_bytes


def context_length(settings: EngineSettings, model_limit: int) -> int:
    if settings.max_model_len and settings.max_model_len > model_limit:
        raise LoadError(
            f"max-model-len is {settings.max_model_len}, but the model's limit is {model_limit}"
        )
    return settings.max_model_len or model_limit


def plan_capacity(
    settings: EngineSettings,
    rows: int,
    context: int,
    block_bytes: int,
    free_bytes: int,
    cache_share: float,
    graphs_hold_memory: bool = True,
) -> Capacity:
    """One whole context always fits, so the oldest request can always finish."""
    graph_bytes = graph_budget(settings, free_bytes)
    if settings.kv_cache_memory_bytes:
        left = free_bytes - max(0, settings.graph_memory_bytes or 0)
        if settings.kv_cache_memory_bytes > left:
            raise _too_much("kv-cache-memory-bytes", settings.kv_cache_memory_bytes, left)
        blocks = settings.kv_cache_memory_bytes // block_bytes
    else:
        for_graphs = graph_bytes if graph_bytes < math.inf else free_bytes * DEFAULT_GRAPH_SHARE
        for_graphs *= graphs_hold_memory
        wanted = blocks_for(max(context, rows * DEFAULT_TOKENS_PER_ROW))
        blocks = min(wanted, int((free_bytes - for_graphs) * cache_share) // block_bytes)
    held = blocks * BLOCK_TOKENS
    if held < context:
        needed = blocks_for(context) * block_bytes
        if settings.max_model_len or blocks < 1:
            raise LoadError(
                f"the KV cache holds {held} tokens, but a context of {context} needs {needed} "
                "bytes: raise kv-cache-memory-bytes or lower max-model-len"
            )
        log.warning(
            "The context is cut to the %d tokens that the KV cache holds; "
            "all %d need --kv-cache-memory-bytes %d",
            held,
            context,
            needed,
        )
    return Capacity(blocks, min(context, held), graph_bytes)


def _too_much(flag: str, asked: int, free_bytes: int) -> LoadError:
    return LoadError(
        f"{flag} is {asked / 2**20:,.1f} MiB, but only {free_bytes / 2**20:,.1f} MiB are free"
    )
