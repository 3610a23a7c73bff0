"""How many rows, KV blocks and tokens of context an engine gets."""

import logging
from dataclasses import dataclass

from llm.engine.rows import BLOCK_TOKENS, blocks_for
from llm.errors import LoadError
from llm.settings import EngineSettings

log = logging.getLogger(__name__)

ROWS_PER_THREAD = 16
MAX_DEFAULT_ROWS = 256
DEFAULT_TOKENS_PER_ROW = 2048


@dataclass(frozen=True)
class Capacity:
    blocks: int
    max_model_len: int


def row_ceiling(settings: EngineSettings, hardware_threads: int) -> int:
    return settings.max_num_seqs or min(ROWS_PER_THREAD * hardware_threads, MAX_DEFAULT_ROWS)


def context_length(settings: EngineSettings, model_limit: int) -> int:
    if settings.max_model_len and settings.max_model_len > model_limit:
        raise LoadError(
            f"max-model-len is {settings.max_model_len}, but the model's limit is {model_limit}"
        )
    return settings.max_model_len or model_limit


def plan_capacity(
    settings: EngineSettings, rows: int, context: int, block_bytes: int, free_bytes: int
) -> Capacity:
    """One whole context always fits, so the oldest request can always finish."""
    if settings.kv_cache_memory_bytes:
        if settings.kv_cache_memory_bytes > free_bytes:
            raise LoadError(
                f"kv-cache-memory-bytes is {settings.kv_cache_memory_bytes}, "
                f"but only {free_bytes} bytes of memory are free"
            )
        blocks = settings.kv_cache_memory_bytes // block_bytes
    else:
        wanted = blocks_for(max(context, rows * DEFAULT_TOKENS_PER_ROW))
        blocks = min(wanted, free_bytes // 2 // block_bytes)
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
    return Capacity(blocks, min(context, held))
