"""Assembles a model from its settings."""

from dataclasses import dataclass

from llm.backends.device import Device
from llm.backends.select import choose_backend
from llm.cache.pages import BlockPool
from llm.engine.capacity import context_length, plan_capacity
from llm.engine.context import ExecutionContext
from llm.engine.core import EngineCore
from llm.engine.loop import Engine
from llm.engine.pacer import Pacer
from llm.engine.scheduler import Scheduler
from llm.frontend.generation_config import read_generation_config
from llm.frontend.job_factory import JobFactory
from llm.frontend.text.prompt import ChatEncoder, read_template
from llm.frontend.text.vocabulary import Vocabulary, load_tokenizer
from llm.hardware import resident_memory
from llm.models.config import read_config
from llm.runner.graphs.assembly import warm_dispatcher
from llm.runner.sampling.logits_processor import Factory, LogitsProcessor, try_factory
from llm.settings import EngineSettings
from llm.step import BLOCK_TOKENS, SlotTable
from llm.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Model:
    device: Device
    engine: Engine
    jobs: JobFactory
    hook_factory: Factory | None
    facts: dict[str, str]  # For people to read.

    def build_context(self, row: int) -> ExecutionContext:
        vocabulary = self.jobs.vocabulary
        hook = (
            LogitsProcessor(self.hook_factory, vocabulary.tokenizer) if self.hook_factory else None
        )
        return ExecutionContext(self.engine.core.rows, row, vocabulary, hook)


def load_model(
    settings: EngineSettings, device: Device, row_count: int, hook: Factory | None = None
) -> Model:
    """Everything that can be refused cheaply is refused before the weights are fetched."""
    checkpoint = Checkpoint(settings.model)
    config = read_config(checkpoint)
    context = context_length(settings, config.max_position_embeddings)
    build_backend = choose_backend(settings, device, config, context)
    tokenizer = load_tokenizer(checkpoint.folder)
    template = settings.chat_template and read_template(settings.chat_template, tokenizer)
    encoder = ChatEncoder(tokenizer, template)
    defaults, end_tokens = read_generation_config(checkpoint, tokenizer.eos_token_id)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, config.vocab_size, end_tokens)
    if hook:
        try_factory(hook, vocabulary.tokenizer)
    checkpoint.fetch_weights()
    with device.holding("the weights"):
        backend = build_backend(checkpoint)

    with backend.turn:
        free = device.free_memory()
    capacity = plan_capacity(
        *(settings, row_count, context, backend.block_bytes, free),
        cache_share=device.cache_share,
        graphs_hold_memory=backend.graphs in ("separate", "shared"),
    )
    rows = SlotTable(row_count, capacity.max_model_len, vocabulary.size)
    with backend.turn, device.holding("the KV cache"):
        backend.allocate(rows, capacity.blocks)
    dispatcher = warm_dispatcher(settings, backend, row_count, capacity)
    speculates = {"auto": backend.is_batch_invariant, "off": False, "ngram": True}[
        settings.speculation
    ]
    scheduler = Scheduler(
        BlockPool(capacity.blocks),
        settings.max_num_batched_tokens,
        Pacer(backend.attention_break_even),
        speculates,
    )
    with backend.turn:
        left = device.free_memory()
    facts = {
        "Device": device.name,
        "Back end": f"{backend.description}; speculation {'ngram' if speculates else 'off'}",
        "Context": f"{capacity.max_model_len:,} tokens",
        "KV cache": f"{capacity.blocks * BLOCK_TOKENS:,} tokens, "
        f"in up to {_size(capacity.blocks * backend.block_bytes)}",
        "Graphs": f"{len(dispatcher.store.graphs)} in {_size(dispatcher.store.nbytes)}",
        "Memory": f"{_size(resident_memory())} in use by the process, "
        f"{_size(left)} free on the {'card' if device.is_accelerator else 'machine'}",
        "Chat": str(encoder.template or "no template, so only completions are served"),
    }
    jobs = JobFactory(
        encoder, vocabulary, defaults, capacity.max_model_len, settings.max_reply_tokens
    )
    return Model(
        device, Engine(EngineCore(rows, scheduler, dispatcher, backend)), jobs, hook, facts
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
