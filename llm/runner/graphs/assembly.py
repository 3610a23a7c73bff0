"""Builds a back end's dispatcher from the settings, and warms it up."""

import logging
from typing import Any

from llm.engine.capacity import Capacity
from llm.engine.scheduler import DRAFTING_STEP_TOKENS
from llm.runner.backend import Backend
from llm.runner.graphs.buckets import BucketSizes
from llm.runner.graphs.dispatcher import GraphDispatcher
from llm.runner.graphs.policy import GraphPolicy, RaggedPolicy, StaticPolicy
from llm.settings import EngineSettings

log = logging.getLogger(__name__)

# A static pass copies the blocks that it lists, so beyond this a step takes several passes.
_MOST_LISTED_BLOCKS = 8192


def warm_dispatcher(
    settings: EngineSettings, backend: Backend[Any], rows: int, capacity: Capacity
) -> GraphDispatcher:
    if backend.graphs == "compiled" and capacity.graph_bytes:
        log.info(
            "With torch.compile there are no graphs to hold memory. A prompt that bypasses runs "
            "uncompiled, which shortens the warm-up and saves no memory"
        )
    policy = _policy(settings, backend, max(rows, DRAFTING_STEP_TOKENS), capacity)
    dispatcher = GraphDispatcher(backend, policy, capacity.graph_bytes)
    dispatcher.warm_up()
    return dispatcher


def _policy(
    settings: EngineSettings, backend: Backend[Any], decode_tokens: int, capacity: Capacity
) -> GraphPolicy:
    step_tokens, limit = settings.max_num_batched_tokens, settings.max_graph_capture_tokens
    limit = step_tokens if limit is None else limit
    if backend.padding == "all":
        blocks = min(capacity.blocks, _MOST_LISTED_BLOCKS)
        return StaticPolicy(step_tokens, decode_tokens, limit, capacity.max_model_len, blocks)
    return RaggedPolicy(
        BucketSizes(1, step_tokens, backend.padding == "tokens"), decode_tokens, limit
    )
