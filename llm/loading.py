"""Assembles a model from its runner, its frontend and its engine."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm.adapters import AdapterLoader, describe_adapters
from llm.backends.device import Device
from llm.backends.prompt_cache import PromptCacheLoader
from llm.building import Builder
from llm.engine.context import ExecutionContext
from llm.engine.core import EngineCore
from llm.engine.image_encoder import ImageEncoder
from llm.engine.loop import Engine
from llm.engine.proposers.base import Proposer
from llm.engine.proposers.draft_model import DraftModelProposer
from llm.engine.proposers.ngram import MATCH_LENGTHS, NgramProposer
from llm.frontend.generation_config import GenerationDefaults, read_generation_config
from llm.frontend.job_factory import JobFactory
from llm.frontend.pooling_jobs import PoolingJobs
from llm.frontend.template_variables import check_template_defaults
from llm.frontend.text.prompt import ChatEncoder, read_template
from llm.frontend.text.vocabulary import Vocabulary
from llm.hardware import format_size, resident_memory
from llm.memory.ledger import Account
from llm.ranks.device import RankDevices
from llm.runner.executor import Executor
from llm.runner.model_runner import ModelRunner
from llm.runner.sampling.logits_processor import Factory, LogitsProcessor, try_factory
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.step import PAGE_TOKENS, Adapter
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.source import template_of

log = logging.getLogger(__name__)


class Frontend(NamedTuple):
    """What a model's small files say about its prompts and replies."""

    tokenizer: Any
    encoder: ChatEncoder
    vocabulary: Vocabulary
    defaults: GenerationDefaults


def read_frontend(loader: RunnerLoader, processor_factory: Factory | None) -> Frontend:
    settings, tokenizer = loader.settings, loader.tokenizer
    source = settings.chat_template or template_of(loader.own_adapter)
    template = source and read_template(source, tokenizer)
    encoder = ChatEncoder(tokenizer, template)
    if variables := settings.default_chat_template_kwargs:
        check_template_defaults(encoder, variables)
    defaults, end_tokens = read_generation_config(
        loader.checkpoint, tokenizer.eos_token_id, settings.override_generation_config
    )
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, loader.config.vocab_size, end_tokens)
    if processor_factory and not loader.config.pooling:
        try_factory(processor_factory, vocabulary.tokenizer)
    return Frontend(tokenizer=tokenizer, encoder=encoder, vocabulary=vocabulary, defaults=defaults)


@dataclass(frozen=True, kw_only=True)
class Model:
    device: Device
    account: Account
    engine: Engine
    builder: Builder  # For adapters. The engine knows only its executor.
    jobs: JobFactory
    processor_factory: Factory | None
    facts: dict[str, str]  # For people to read.
    adapter_loader: AdapterLoader | None
    swaps_adapters: bool

    def load_adapters(self, paths: dict[str, str]) -> dict[str, Adapter]:
        """Beside those in use, which only `use_adapters` replaces."""
        assert self.adapter_loader
        return self.adapter_loader.reload(paths, self.builder.load_adapters, self.jobs.adapters)

    def use_adapters(self, adapters: dict[str, Adapter]) -> None:
        self.jobs.adapters = adapters
        self.account.note_adapters(sum(each.weights.nbytes for each in adapters.values()))
        self.facts["Adapters"] = describe_adapters(adapters)

    def build_context(self, slot: int) -> ExecutionContext:
        vocabulary, factory = self.jobs.vocabulary, self.processor_factory
        processor = LogitsProcessor(factory, vocabulary.tokenizer) if factory else None
        return ExecutionContext(self.engine.core.runner, slot, vocabulary, processor)


def load_model(
    settings: EngineSettings,
    device: Device,
    slot_count: int,
    processor_factory: Factory | None = None,
    loader: RunnerLoader | None = None,
    frontend: Frontend | None = None,
) -> Model:
    """Everything that can be refused cheaply is refused before the weights are fetched.

    Models that share a ledger each bring their `loader`.
    """
    loader = loader or RunnerLoader(settings, device)
    settings, reservation = loader.settings, loader.reserve(slot_count)
    frontend = frontend or read_frontend(loader, processor_factory)
    tokenizer, encoder, vocabulary, defaults = frontend
    vision = loader.vision

    # This is no error, since a flag applies to every model, and only some may have a draft model.
    if (
        not settings.draft_model
        and settings.draft_quantization != EngineSettings().draft_quantization
    ):
        log.warning("draft-quantization has no effect: %s has no draft-model", settings.model)
    draft_loader = settings.draft_model and loader.draft_loader(settings.draft_model, tokenizer)
    disk = None
    if settings.prompt_cache_dir:
        disk = PromptCacheLoader(settings, loader.checkpoint, vision.projector)
    if draft_loader:
        runner, draft = loader.load_pair(draft_loader, slot_count)
    else:
        runner, draft = loader.load(slot_count), None
    traits, context = runner.traits, runner.capacity.max_model_len
    speculates = settings.speculation == "ngram" or (
        settings.speculation == "auto" and traits.is_batch_invariant
    )
    proposers: list[Proposer] = [NgramProposer()] if speculates else []
    if draft:
        # A long match is as good a guess as the draft model's, and it is free.
        proposers[:0] = [NgramProposer(MATCH_LENGTHS[:1]), DraftModelProposer(draft)]
    kinds = ["draft model"] * bool(draft) + ["ngram"] * speculates
    stats = runner.stats()
    with runner.lock:
        left = device.free_memory()
    facts = describe_files(loader.checkpoint) | {
        "Device": device.name,
        "Back end": f"{traits.description}; speculation {' and '.join(kinds) or 'off'}",
        "Context": f"{context:,} tokens",
        "KV cache": _describe_cache(runner, settings),
        "Graphs": f"{stats.graphs} in {format_size(stats.graph_bytes)}",
        "Memory": f"{format_size(resident_memory())} in use by the process, "
        f"{format_size(left)} free on the {'card' if device.is_accelerator else 'machine'}",
        "Chat": str(encoder.tool_template or "no template, so only completions are served"),
    }
    facts |= vision.facts
    if isinstance(device, RankDevices):
        facts["Ranks"] = f"{device.describe_processes()}; threads and bytes here are for each rank"
    pooling = _pooling_jobs(loader, tokenizer, vocabulary, context)
    if pooling:
        del facts["Chat"]
        facts["Task"] = str(pooling)
    if draft:
        facts["Draft model"] = _describe_draft(draft.runner, settings)
    core = EngineCore(runner, settings.max_num_batched_tokens, proposers)
    if disk:
        image_settings = vision.plan.processor if vision.plan else None
        assert isinstance(runner, ModelRunner)  # Ranks have refused the setting.
        core.cache.add_disk(disk.storage(loader.config, runner.backend, image_settings))
        facts["Prompt cache"] = f"up to {format_size(disk.folder.budget)} in {disk.folder.path}"
    more_buffers = stats.graph_bytes
    if draft:
        more_buffers += draft.runner.capacity.pages * draft.runner.traits.cache_layout.page_bytes
    reservation.note_loaded(core.cache.pool, traits.cache_layout, runner.capacity, more_buffers)
    if loader.own_adapter:
        facts["Base model"] = str(loader.checkpoint.name)
    model = Model(
        device=device,
        account=reservation.account,
        builder=loader.builder,
        engine=Engine(core, ImageEncoder(core, vision.encode) if vision.encode else None),
        jobs=JobFactory(
            encoder,
            vocabulary,
            defaults,
            context,
            settings.max_reply_tokens,
            settings.default_chat_template_kwargs,
            pooling=pooling,
            images=vision.reader,
            why_text_only=vision.why_text_only,
        ),
        processor_factory=None if pooling else processor_factory,
        facts=facts,
        adapter_loader=loader.adapter_loader,
        swaps_adapters=bool(loader.adapter_loader) and loader.swaps_adapters,
    )
    if loader.adapters:
        model.use_adapters(loader.adapters)
    return model


def _pooling_jobs(
    loader: RunnerLoader, tokenizer: Any, vocabulary: Vocabulary, context: int
) -> PoolingJobs | None:
    if not (loader.config.pooling and loader.decoder):
        return None
    has_types = getattr(loader.config.text, "type_vocab_size", 0) > 1
    return PoolingJobs(
        loader.config.pooling,
        vocabulary,
        max_model_len=context,
        output_width=loader.decoder.output_width,
        has_token_types=has_types and "token_type_ids" in tokenizer.model_input_names,
    )


def describe_files(checkpoint: Checkpoint) -> dict[str, str]:
    """What the model's name alone leaves open."""
    facts = {"Commit": checkpoint.commit, "File": checkpoint.gguf_file}
    return {subject: text for subject, text in facts.items() if text}


def _describe_cache(runner: Executor, settings: EngineSettings) -> str:
    layout, pages = runner.traits.cache_layout, runner.capacity.pages
    if not layout.groups:
        return "none, since an encoder keeps no state"
    tokens = layout.longest_sequence(pages, settings.max_num_batched_tokens, pages * PAGE_TOKENS)
    text = f"up to {format_size(pages * layout.page_bytes)}"
    if any(group.is_paged for group in layout.groups):  # Otherwise a text of any length fits.
        text = f"{tokens:,} tokens, in {text}"
    if layout.state_pages:
        state = format_size(layout.state_pages * layout.page_bytes)
        text += f"; one recurrent state takes {state} of it"
    return text


def _describe_draft(runner: Executor, settings: EngineSettings) -> str:
    traits, capacity = runner.traits, runner.capacity
    cache = format_size(capacity.pages * traits.cache_layout.page_bytes)
    return (
        f"{settings.draft_model}; {traits.description}; for texts of {capacity.max_model_len:,} "
        f"tokens, with a cache of up to {cache}"
    )
