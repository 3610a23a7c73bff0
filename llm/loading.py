"""Assembles a model from its settings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from llm.backends.base import Backend
from llm.backends.cpu.backend import CpuBackend
from llm.backends.cpu.library import load_kernels
from llm.backends.reference.backend import TorchBackend
from llm.engine.blocks import BlockPool
from llm.engine.capacity import context_length, plan_capacity
from llm.engine.context import ExecutionContext
from llm.engine.loop import Engine
from llm.engine.pacer import Pacer
from llm.engine.rows import BLOCK_TOKENS, Rows
from llm.engine.scheduler import Scheduler
from llm.errors import LoadError
from llm.graphs.dispatcher import GraphDispatcher
from llm.graphs.policy import GraphPolicy
from llm.hardware import free_memory, usable_threads
from llm.job import JobFactory
from llm.models.checkpoint import Checkpoint
from llm.models.families import describe
from llm.models.generation import read_generation_defaults
from llm.models.spec import ModelSpec
from llm.settings import EngineSettings
from llm.text.prompt import PromptEncoder

log = logging.getLogger(__name__)

BackendFactory = Callable[[Checkpoint, ModelSpec], Backend[Any]]


@dataclass(frozen=True)
class Model:
    engine: Engine
    jobs: JobFactory
    rows: Rows

    def build_context(self, row: int) -> ExecutionContext:
        return ExecutionContext(self.rows, row, self.jobs.encoder.tokenizer)


def load_model(settings: EngineSettings, row_count: int) -> Model:
    """Everything that can be refused cheaply is refused before the weights are fetched."""
    build_backend = choose_backend(settings)
    checkpoint = Checkpoint(settings.model)
    spec = describe(checkpoint.read_json("config.json"))
    context = context_length(settings, spec.max_positions)
    encoder = PromptEncoder(checkpoint.folder)
    defaults = read_generation_defaults(checkpoint, encoder.end_token)
    checkpoint.fetch_weights()
    backend = build_backend(checkpoint, spec)

    capacity = plan_capacity(settings, row_count, context, backend.block_bytes, free_memory())
    rows = Rows(row_count, capacity.max_model_len)
    backend.allocate(rows, capacity.blocks)
    policy = _graph_policy(settings, row_count) if backend.captures_graphs else None
    dispatcher = GraphDispatcher(backend, policy)
    dispatcher.warm_up()
    scheduler = Scheduler(
        BlockPool(capacity.blocks),
        settings.max_num_batched_tokens,
        Pacer(spec.attention_break_even),
    )
    log.info("Back end: %s", backend.description)
    log.info(
        "Context: %d tokens. KV cache: %d tokens in up to %d MiB. Graphs: up to %d MiB",
        capacity.max_model_len,
        capacity.blocks * BLOCK_TOKENS,
        capacity.blocks * backend.block_bytes >> 20,
        dispatcher.graph_bytes >> 20,
    )
    jobs = JobFactory(encoder, defaults, spec.vocab_size, capacity.max_model_len)
    return Model(Engine(rows, scheduler, dispatcher, backend), jobs, rows)


def choose_backend(settings: EngineSettings) -> BackendFactory:
    if settings.device not in ("auto", "cpu"):
        raise LoadError(f"there is no back end for the device '{settings.device}'; use cpu")
    threads = settings.threads or usable_threads()
    if settings.backend == "torch":
        if settings.instruction_set:
            raise LoadError("instruction-set applies to the cpu back end only")
        dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
        return partial(TorchBackend, dtype=dtype, threads=threads)
    if settings.dtype == "float32":
        raise LoadError("the cpu back end runs bfloat16 only; float32 needs --backend torch")
    return partial(CpuBackend, kernels=load_kernels(settings.instruction_set), threads=threads)


def _graph_policy(settings: EngineSettings, rows: int) -> GraphPolicy | None:
    if settings.enforce_eager:
        return None
    budget, limit = settings.max_num_batched_tokens, settings.max_graph_capture_tokens
    return GraphPolicy(budget, rows, budget if limit is None else limit)
