"""A back end, loaded as the server would load it, and driven a step at a time."""

from typing import Any

import numpy as np

from llm.backends.find_device import find_device
from llm.backends.select import choose_backend
from llm.engine.capacity import Capacity, context_length, graph_budget
from llm.runner.graphs.assembly import warm_dispatcher
from llm.settings import EngineSettings
from llm.step import SPARE_LOGITS, Chunk, Floats, SlotTable, Tokens, blocks_for
from llm.weights.checkpoint import Checkpoint

ROWS = 4


class Subject:
    """Each row has blocks of its own for `length` tokens."""

    def __init__(
        self, settings: EngineSettings, checkpoint: Checkpoint, config: Any, length: int
    ) -> None:
        context = context_length(settings, config.max_position_embeddings)
        self.device = device = find_device(settings)
        build_backend = choose_backend(settings, device, config, context)
        checkpoint.fetch_weights()
        with device.holding("the weights"):
            self.backend = build_backend(checkpoint)
        self.rows = SlotTable(ROWS, length, config.vocab_size)
        self.rows.block_tables[:] = np.arange(ROWS * blocks_for(length)).reshape(ROWS, -1)
        blocks = self.rows.block_tables.size
        capacity = Capacity(blocks, length, graph_budget(settings, device.free_memory()))
        with device.holding("the KV cache"):
            self.backend.allocate(self.rows, blocks)
        self.dispatcher = warm_dispatcher(settings, self.backend, ROWS, capacity)

    def step(self, *chunks: Chunk) -> Floats:
        """The logits that the last chunk asks for."""
        logits, end = self.dispatcher.run(list(chunks)), sum(chunk.logits for chunk in chunks)
        return np.array([self.backend.view(logits, i) for i in range(end - chunks[-1].logits, end)])

    def logits(self, tokens: Tokens) -> Floats:
        """After each token of a text."""
        self.rows.tokens[0, : len(tokens)] = tokens
        sizes = (
            (at, min(SPARE_LOGITS, len(tokens) - at)) for at in range(0, len(tokens), SPARE_LOGITS)
        )
        return np.concatenate([self.step(Chunk(0, at, size, size, True)) for at, size in sizes])
