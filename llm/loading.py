"""Assembles a model from its settings."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from llm.adapters import AdapterLoader, describe_adapters
from llm.backends.device import Device
from llm.backends.prompt_cache import PromptCacheLoader
from llm.backends.select import refuse_unfit_ranks, select_backend
from llm.building import Builder, LoadedWeights, LocalBuilder
from llm.engine.context import ExecutionContext
from llm.engine.core import EngineCore
from llm.engine.image_encoder import ImageEncoder
from llm.engine.loop import Engine
from llm.engine.proposers.base import Proposer
from llm.engine.proposers.draft_model import DraftModelProposer
from llm.engine.proposers.draft_runner import DraftRunner
from llm.engine.proposers.ngram import MATCH_LENGTHS, NgramProposer
from llm.errors import LoadError, UnsupportedError
from llm.frontend.generation_config import GenerationDefaults, read_generation_config
from llm.frontend.job_factory import JobFactory
from llm.frontend.pooling_jobs import PoolingJobs
from llm.frontend.template_variables import check_template_defaults
from llm.frontend.text.prompt import ChatEncoder, read_template
from llm.frontend.text.vocabulary import Vocabulary
from llm.hardware import format_size, resident_memory
from llm.memory.footprint import Estimate, Footprint, footprint_of, tower_bytes
from llm.memory.ledger import Account, Ledger
from llm.memory.refusal import refuse_oversized_gguf
from llm.memory.reservation import Reservation
from llm.models.config import ModelConfig, read_config
from llm.models.registry import describe_network
from llm.rank import Rank
from llm.ranks.device import RankDevices
from llm.ranks.executor import RankBuilder
from llm.runner import draft_checks
from llm.runner.capacity import Capacity, context_length, split_off_draft
from llm.runner.executor import Executor
from llm.runner.model_runner import ModelRunner
from llm.runner.sampling.logits_processor import Factory, LogitsProcessor, try_factory
from llm.settings import EngineSettings
from llm.step import PAGE_TOKENS, Adapter
from llm.vision_loading import VisionLoader
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.source import base_of, template_of
from llm.weights.model_name import ModelName
from llm.weights.reader import check_tensor_names

log = logging.getLogger(__name__)


class RunnerLoader:
    """Refuses all that the config and the settings rule out. Only `load` fetches the weights."""

    def __init__(
        self,
        settings: EngineSettings,
        device: Device,
        checkpoint: Checkpoint | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        named = checkpoint or Checkpoint(settings.model, settings.revision)
        self.own_adapter = named if named.is_adapter else None
        self.checkpoint = base_of(named) if named.is_adapter else named
        self._ledger = ledger or Ledger()
        refuse_oversized_gguf(settings, self.checkpoint, device, self._ledger)
        self.config = config = _read_runnable_config(settings, self.checkpoint)
        self._settings = settings = _without_generation(settings) if config.pooling else settings
        self.device = device
        # With several ranks this describes the first one's part, which is the largest.
        rank = Rank(count=settings.tensor_parallel_size)
        self._selection = select_backend(settings, device, config, rank)
        self.builder: Builder = (
            RankBuilder(settings, device, config.vocab_size)
            if isinstance(device, RankDevices)
            else LocalBuilder(settings, device, self._selection, config.vocab_size)
        )
        self.decoder = self._selection.decoder
        self.vision = VisionLoader(settings, config, self.checkpoint, self._selection)
        longest = config.longest_context
        if self.decoder:
            longest = min(longest, self.decoder.longest_input)
        self._context = context_length(settings, min(config.default_context, longest), longest)
        self._reservation: Reservation | None = None
        self._draft: RunnerLoader | None = None
        if self.decoder and (names := self.checkpoint.tensor_names()):
            check_tensor_names(self.decoder.weights, names)
        # Set before the load, these are used and none are read. A load onto a card sets them.
        self.weights: object = None
        self.swaps_adapters = False  # Known once the weights have loaded.
        self.adapters: dict[str, Adapter] = {}  # Filled when the weights load.
        self.adapter_loader = None
        if settings.lora_modules or self.own_adapter:
            self.adapter_loader = AdapterLoader(
                settings.lora_modules or {},
                own=self.own_adapter,
                base=self.checkpoint,
                decoder=self.decoder,
                device=device,
                ledger=self._ledger,
            )

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter that is served in place of a model may bring its own."""
        own = self.own_adapter
        return (own if own and own.has_file("tokenizer.json") else self.checkpoint).tokenizer()

    def reserve(self, slot_count: int, is_alone: bool = False) -> Reservation:
        """Sets the model's memory aside, once. Refuses a model that cannot fit.

        With `is_alone`, it has neither a draft model nor a vision tower.
        """
        if self._reservation:
            return self._reservation
        settings, vision = self._settings, self.vision
        draft_model = None if is_alone else settings.draft_model
        draft = self._open_draft(draft_model) if draft_model else None
        if not is_alone:
            vision.describe(lambda: self.tokenizer)
        estimate = Estimate(
            model=self._footprint(),
            draft=draft._footprint() if draft else None,
            slots=slot_count,
            context=self._context,
            adapter_bytes=self.adapter_loader.least_bytes if self.adapter_loader else 0,
            tower_bytes=tower_bytes(vision.plan.weights, self._selection) if vision.plan else 0,
        )
        self._reservation = Reservation(settings, estimate, self.device, self._ledger, vision)
        return self._reservation

    def fetch(self) -> None:
        """Downloads the weights and checks their names, without touching the device."""
        self.checkpoint.fetch_weights()
        if self.decoder:
            check_tensor_names(self.decoder.weights, self.checkpoint.tensor_names() or ())

    def load(self, slot_count: int) -> Executor:
        """Leaves out any draft model, and any tower that has not been reserved."""
        self.reserve(slot_count, is_alone=True)
        return self.builder.start(slot_count, self._plan(self._load_weights(), slot_count))

    def draft_loader(self, model: str, tokenizer: Any) -> "RunnerLoader":
        """Refuses a draft model that cannot go with this one."""
        draft = self._open_draft(model)
        with draft_checks.naming_draft(model):
            theirs = draft.checkpoint.tokenizer().backend_tokenizer
            draft_checks.refuse_other_vocabulary(tokenizer.backend_tokenizer, theirs)
        return draft

    def load_pair(self, draft: "RunnerLoader", slot_count: int) -> tuple[Executor, DraftRunner]:
        """Both models' weights load first, and their caches share the memory that is left."""
        self.reserve(slot_count)
        with draft_checks.naming_draft(draft._settings.model):
            draft_loaded = draft._load_weights()
        loaded = self._load_weights()
        capacity, draft_capacity = split_off_draft(
            self._settings,
            self._plan(loaded, slot_count, draft_loaded),
            loaded.cache_layout,
            draft_loaded.cache_layout,
            context=self._context,
            draft_context=draft._context,
        )
        runner = self.builder.start(slot_count, capacity)
        draft_runner = draft.builder.start(slot_count, draft_capacity)
        shared_tokens = min(self.config.vocab_size, draft.config.vocab_size)
        return runner, DraftRunner(draft_runner, runner, shared_tokens)

    def _open_draft(self, model: str) -> "RunnerLoader":
        if self._draft:
            return self._draft
        with draft_checks.naming_draft(model):
            settings, kind = draft_checks.draft_settings(self._settings, model), self.device.kind
            draft_checks.refuse_other_backend(self._settings, kind, self.config)
            is_same_repo = ModelName.parse(model).place == self.checkpoint.name.place
            checkpoint = Checkpoint(model, self.checkpoint.commit if is_same_repo else None)
            refuse_oversized_gguf(settings, checkpoint, self.device, self._ledger)
            config = _read_runnable_config(settings, checkpoint)
            draft_checks.refuse_other_backend(settings, kind, config)
            self._draft = RunnerLoader(settings, self.device, checkpoint)
        return self._draft

    def _footprint(self) -> Footprint:
        return footprint_of(self._settings, self._selection, self.config, self.checkpoint)

    def _load_weights(self) -> LoadedWeights:
        loaded = self.builder.load_weights(self.checkpoint, self.weights)
        self.weights, self.swaps_adapters = loaded.kept, loaded.swaps_adapters
        with self.device.holding("the vision tower"):
            self.vision.load(self.builder.load_tower)
        if self._reservation and not self.vision.plan:
            self._reservation.note_no_tower()
        if self.adapter_loader:
            self.adapters = self.adapter_loader.load(self.builder.load_adapters)
        return loaded

    def _plan(
        self, loaded: LoadedWeights, slot_count: int, draft: LoadedWeights | None = None
    ) -> Capacity:
        draft_layout = draft.cache_layout if draft else None
        reservation = self.reserve(slot_count)
        return reservation.plan(loaded.cache_layout, loaded.graphs_hold_memory, draft_layout)


def check_size_early(settings: EngineSettings) -> None:
    """Refuses a tensor-parallel-size before its ranks start, which takes seconds and gigabytes."""
    if settings.tensor_parallel_size == 1:
        return
    named = Checkpoint(settings.model, settings.revision)
    checkpoint = base_of(named) if named.is_adapter else named
    if not checkpoint.gguf_file:  # Reading its config would fetch it, though it may not fit.
        refuse_unfit_ranks(settings, _read_runnable_config(settings, checkpoint))


def _read_runnable_config(settings: EngineSettings, checkpoint: Checkpoint) -> ModelConfig:
    """Refuses the fallback, whose classes read the folder themselves, for all but plain weights."""
    kind = "GGUF files" if checkpoint.gguf_file else "quantized checkpoints"
    reason = f"the transformers back end cannot read {kind}; use the original safetensors"
    is_fallback = settings.backend == "transformers"
    if is_fallback and checkpoint.gguf_file:  # Reading its config would fetch it.
        raise LoadError(reason)
    config = read_config(checkpoint, may_pool=settings.runner == "auto")
    if is_fallback and config.is_quantized:
        raise LoadError(reason)
    try:
        if not is_plain(checkpoint, config):
            describe_network(config)
    except UnsupportedError as missing:
        raise LoadError(f"hotslot's own kernels do not support {missing}, and {reason}") from None
    return config


def is_plain(checkpoint: Checkpoint, config: ModelConfig) -> bool:
    """Whether it is unquantized safetensors, which transformers can read too."""
    return not (checkpoint.gguf_file or config.is_quantized)


class Frontend(NamedTuple):
    """What a model's small files say about its prompts and replies."""

    tokenizer: Any
    encoder: ChatEncoder
    vocabulary: Vocabulary
    defaults: GenerationDefaults


def read_frontend(
    settings: EngineSettings, loader: RunnerLoader, processor_factory: Factory | None
) -> Frontend:
    if loader.config.pooling:
        settings, processor_factory = _without_generation(settings), None
    tokenizer = loader.tokenizer
    source = settings.chat_template or template_of(loader.own_adapter)
    template = source and read_template(source, tokenizer)
    encoder = ChatEncoder(tokenizer, template)
    if variables := settings.default_chat_template_kwargs:
        check_template_defaults(encoder, variables)
    defaults, end_tokens = read_generation_config(
        loader.checkpoint, tokenizer.eos_token_id, settings.override_generation_config
    )
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, loader.config.vocab_size, end_tokens)
    if processor_factory:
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
    reservation = loader.reserve(slot_count)
    if loader.config.pooling:
        settings, processor_factory = _without_generation(settings), None
    frontend = frontend or read_frontend(settings, loader, processor_factory)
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
        processor_factory=processor_factory,
        facts=facts,
        adapter_loader=loader.adapter_loader,
        swaps_adapters=bool(loader.adapter_loader) and loader.swaps_adapters,
    )
    if loader.adapters:
        model.use_adapters(loader.adapters)
    return model


def _without_generation(settings: EngineSettings) -> EngineSettings:
    """A flag applies to every model of a server, so one that pools passes over these."""
    return replace(
        settings,
        speculation="off",
        draft_model=None,
        draft_quantization=EngineSettings().draft_quantization,
        prompt_cache_dir=None,
        chat_template=None,
        default_chat_template_kwargs=None,
    )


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
