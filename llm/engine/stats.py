"""A snapshot of the engine's state and counters."""

from msgspec import Struct


class EngineStats(Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    pages: int
    pages_used: int
    cache_bytes: dict[str, int]  # What running sequences hold, by state group.
    prompt_tokens: int
    generation_tokens: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    preemptions: int
    draft_tokens: int
    accepted_draft_tokens: int
    graph_bytes: int
    graph_captures: int
    graph_evictions: int
    steps: dict[str, dict[str, int]]  # by phase, then by path
    encoded_images: int = 0
    prompt_cache_restored_tokens: int = 0
    prompt_cache_read_bytes: int = 0
    prompt_cache_written_bytes: int = 0
    prompt_cache_evictions: int = 0
    prompt_cache_failed_reads: int = 0
    prompt_cache_failed_writes: int = 0
