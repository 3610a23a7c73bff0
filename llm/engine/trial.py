"""Runs a model that has just loaded, to see that it can generate at all."""

import numpy as np

from llm.cache.manager import CacheManager
from llm.engine.sequence import Sequence
from llm.errors import LoadError, first_line
from llm.runner.executor import Executor

# A prompt's token and a reply's. The second is turned by RoPE, and reads the cache.
_TOKENS = 2


def try_generating(runner: Executor) -> None:
    """Call it before the engine starts. It has a cache manager of its own, and counts no step."""
    traits = runner.traits
    cache = CacheManager(traits.cache_layout, runner.capacity.pages, runner.slots)
    sequence = Sequence(runner.slots, 0, traits.short_limit)
    sequence.reset(np.arange(min(_TOKENS, runner.capacity.max_model_len), dtype=np.int32))
    cache.attach(sequence)
    for position in range(sequence.length):
        cache.reserve(sequence, position + 1)
        plan = cache.plan([sequence.next_chunk(1, logits=1, is_prompt=position == 0)])
        try:
            with runner.lock:
                is_finite = np.isfinite(runner.try_step(plan)).all()
        except Exception as error:
            raise LoadError(f"a trial generation failed: {first_line(error)}") from error
        if not is_finite:
            raise LoadError(
                "a trial generation gave logits that are not finite, so the weights or "
                "config.json are damaged"
            )
        cache.commit(sequence, 1)
