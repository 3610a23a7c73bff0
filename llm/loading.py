"""Assembles a model from its settings."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from llm.adapters import AdapterLoader, describe_adapters
from llm.backends.device import Device
from llm.backends.prompt_cache import PromptCacheLoader
from llm.backends.select import select_backend
from llm.engine.context import ExecutionContext
from llm.engine.core import EngineCore
from llm.engine.image_encoder import ImageEncoder
from llm.engine.loop import Engine
from llm.engine.proposers.base import Proposer
from llm.engine.proposers.draft_model import DraftModelProposer
from llm.engine.proposers.draft_runner import DraftRunner
from llm.engine.proposers.ngram import MATCH_LENGTHS, NgramProposer
from llm.errors import LoadError, UnsupportedError
from llm.frontend.generation_config import read_generation_config
from llm.frontend.job_factory import JobFactory
from llm.frontend.pooling_jobs import PoolingJobs
from llm.frontend.template_variables import check_template_defaults
from llm.frontend.text.prompt import ChatEncoder, read_template
from llm.frontend.text.vocabulary import Vocabulary
from llm.hardware import format_size, resident_memory
from llm.memory.footprint import Estimate, Footprint, footprint_of, tower_bytes
from llm.memory.ledger import Account, Ledger, LiveCache
from llm.memory.refusal import refuse_oversized_gguf, refuse_unless_it_fits
from llm.models.config import ModelConfig, read_config
from llm.models.registry import describe_network
from llm.runner import draft_checks
from llm.runner.backend import Backend
from llm.runner.capacity import Capacity, context_length, plan_capacity, split_off_draft
from llm.runner.model_runner import ModelRunner
from llm.runner.sampling.logits_processor import Factory, LogitsProcessor, try_factory
from llm.settings import EngineSettings
from llm.step import PAGE_TOKENS, Adapter, SlotTable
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
        self._selection = select_backend(settings, device, config)
        self.decoder = self._selection.decoder
        self.vision = VisionLoader(settings, config, self.checkpoint, self._selection)
        longest = config.longest_context
        if self.decoder:
            longest = min(longest, self.decoder.longest_input)
        self._context = context_length(settings, min(config.default_context, longest), longest)
        self._account: Account | None = None
        self._draft: RunnerLoader | None = None
        if self.decoder and (names := self.checkpoint.tensor_names()):
            check_tensor_names(self.decoder.weights, names)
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

    def reserve(self, slot_count: int, is_alone: bool = False) -> Account:
        """Opens the model's account in the ledger, once. Refuses a model that cannot fit.

        With `is_alone`, it has neither a draft model nor a vision tower.
        """
        if self._account:
            return self._account
        settings, device = self._settings, self.device
        draft_model = None if is_alone else settings.draft_model
        draft = self._open_draft(draft_model) if draft_model else None
        estimate = Estimate(
            model=self._footprint(),
            draft=draft._footprint() if draft else None,
            slots=slot_count,
            context=self._context,
            adapter_bytes=self.adapter_loader.least_bytes if self.adapter_loader else 0,
        )
        refuse_unless_it_fits(settings, estimate, device, self._ledger)
        if not is_alone:
            estimate = self._with_tower(estimate)
        need = estimate.need(settings)
        is_mapped = estimate.model.is_mapped and not device.is_accelerator
        self._account = Account(
            model=settings.model,
            device=device,
            need=need,
            mapped_bytes=need.weights if is_mapped else 0,
        )
        self._ledger.open(self._account)
        return self._account

    def load(self, slot_count: int) -> ModelRunner:
        """Leaves out any draft model, and any tower that has not been reserved."""
        self.reserve(slot_count, is_alone=True)
        backend = self._load_weights()
        return self._start(backend, slot_count, self._plan(backend, slot_count))

    def draft_loader(self, model: str, tokenizer: Any) -> "RunnerLoader":
        """Refuses a draft model that cannot go with this one."""
        draft = self._open_draft(model)
        with draft_checks.naming_draft(model):
            theirs = draft.checkpoint.tokenizer().backend_tokenizer
            draft_checks.refuse_other_vocabulary(tokenizer.backend_tokenizer, theirs)
        return draft

    def load_pair(self, draft: "RunnerLoader", slot_count: int) -> tuple[ModelRunner, DraftRunner]:
        """Both models' weights load first, and their caches share the memory that is left."""
        self.reserve(slot_count)
        with draft_checks.naming_draft(draft._settings.model):
            draft_backend = draft._load_weights()
        backend = self._load_weights()
        capacity, draft_capacity = split_off_draft(
            self._settings,
            self._plan(backend, slot_count, draft_backend),
            backend.cache_layout,
            draft_backend.cache_layout,
            context=self._context,
            draft_context=draft._context,
        )
        runner = self._start(backend, slot_count, capacity)
        draft_runner = draft._start(draft_backend, slot_count, draft_capacity)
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

    def _with_tower(self, estimate: Estimate) -> Estimate:
        """Adds a tower that can run and that fits. Only such a one is fetched."""
        settings, vision = self._settings, self.vision
        vision.describe(lambda: self.tokenizer)
        if not vision.plan:
            return estimate
        whole = dataclasses.replace(estimate, tower_bytes=self._tower_bytes())
        if self._ledger.room(self.device).after_restart().holds(whole.need(settings)):
            # A reload that lacks room only beside the old model fails, and so loses no images.
            refuse_unless_it_fits(settings, whole, self.device, self._ledger)
            vision.fetch()
        else:
            size = format_size(whole.tower_bytes)
            vision.give_up(f"its {size} do not fit in memory beside the model")
        return whole if vision.plan else estimate

    def _tower_bytes(self) -> int:
        return tower_bytes(self.vision.plan.weights, self._selection) if self.vision.plan else 0

    def _footprint(self) -> Footprint:
        return footprint_of(self._settings, self._selection, self.config, self.checkpoint)

    def _load_weights(self) -> Backend[Any]:
        self.checkpoint.fetch_weights()
        with self.device.holding("the weights"):
            backend = self._selection.build(self.checkpoint)
        counted = self._tower_bytes()
        with self.device.holding("the vision tower"):
            self.vision.load(backend)
        if self._account and not self.vision.plan:
            self._account.note_left_out(counted)
        if self.adapter_loader:
            self.adapters = self.adapter_loader.load(backend)
        return backend

    def _plan(
        self, backend: Backend[Any], slot_count: int, draft: Backend[Any] | None = None
    ) -> Capacity:
        settings, device, account = self._settings, self.device, self.reserve(slot_count)
        return plan_capacity(
            settings,
            backend.cache_layout,
            slots=slot_count,
            context=self._context,
            free_bytes=self._ledger.room(device, account).in_all - account.mapped_bytes,
            cache_share=device.cache_share,
            allowance=account.allowance,
            graphs_hold_memory=backend.graphs.holds_memory,
            draft_layout=draft.cache_layout if draft else None,
        )

    def _start(self, backend: Backend[Any], slot_count: int, capacity: Capacity) -> ModelRunner:
        settings, device = self._settings, self.device
        slots = SlotTable(
            slot_count, capacity.max_model_len, self.config.vocab_size, backend.cache_layout.tables
        )
        with backend.lock, device.holding("the KV cache"):
            backend.allocate(slots, capacity.pages)
        return ModelRunner(settings, backend, slots, capacity)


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


@dataclass(frozen=True, kw_only=True)
class Model:
    device: Device
    account: Account
    engine: Engine
    jobs: JobFactory
    processor_factory: Factory | None
    facts: dict[str, str]  # For people to read.
    adapter_loader: AdapterLoader | None

    @property
    def swaps_adapters(self) -> bool:
        return bool(self.adapter_loader) and self.engine.core.backend.swaps_adapters

    def load_adapters(self, paths: dict[str, str]) -> dict[str, Adapter]:
        """Beside those in use, which only `use_adapters` replaces."""
        assert self.adapter_loader
        return self.adapter_loader.reload(paths, self.engine.core.backend, self.jobs.adapters)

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
) -> Model:
    """Everything that can be refused cheaply is refused before the weights are fetched.

    Models that share a ledger each bring their `loader`.
    """
    loader = loader or RunnerLoader(settings, device)
    account = loader.reserve(slot_count)
    if loader.config.pooling:
        settings, processor_factory = _without_generation(settings), None
    tokenizer, vision = loader.tokenizer, loader.vision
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
    backend, context = runner.backend, runner.capacity.max_model_len
    speculates = settings.speculation == "ngram" or (
        settings.speculation == "auto" and backend.is_batch_invariant
    )
    proposers: list[Proposer] = [NgramProposer()] if speculates else []
    if draft:
        # A long match is as good a guess as the draft model's, and it is free.
        proposers[:0] = [NgramProposer(MATCH_LENGTHS[:1]), DraftModelProposer(draft)]
    kinds = ["draft model"] * bool(draft) + ["ngram"] * speculates
    graphs = runner.dispatcher.store
    with backend.lock:
        left = device.free_memory()
    facts = describe_files(loader.checkpoint) | {
        "Device": device.name,
        "Back end": f"{backend.description}; speculation {' and '.join(kinds) or 'off'}",
        "Context": f"{context:,} tokens",
        "KV cache": _describe_cache(runner, settings),
        "Graphs": f"{len(graphs.graphs)} in {format_size(graphs.nbytes)}",
        "Memory": f"{format_size(resident_memory())} in use by the process, "
        f"{format_size(left)} free on the {'card' if device.is_accelerator else 'machine'}",
        "Chat": str(encoder.tool_template or "no template, so only completions are served"),
    }
    facts |= vision.facts
    pooling = _pooling_jobs(loader, tokenizer, vocabulary, context)
    if pooling:
        del facts["Chat"]
        facts["Task"] = str(pooling)
    if draft:
        facts["Draft model"] = _describe_draft(draft.runner, settings)
    core = EngineCore(runner, settings.max_num_batched_tokens, proposers)
    if disk:
        image_settings = vision.plan.processor if vision.plan else None
        core.cache.add_disk(disk.storage(loader.config, backend, image_settings))
        facts["Prompt cache"] = f"up to {format_size(disk.folder.budget)} in {disk.folder.path}"
    _note_loaded(account, settings, core, draft.runner if draft else None)
    if loader.own_adapter:
        facts["Base model"] = str(loader.checkpoint.name)
    model = Model(
        device=device,
        account=account,
        engine=Engine(core, ImageEncoder(core, vision.encode) if vision.encode else None),
        jobs=JobFactory(
            encoder,
            vocabulary,
            defaults,
            context,
            settings.max_reply_tokens,
            variables,
            pooling=pooling,
            images=vision.reader,
            why_text_only=vision.why_text_only,
        ),
        processor_factory=processor_factory,
        facts=facts,
        adapter_loader=loader.adapter_loader,
    )
    if loader.adapters:
        model.use_adapters(loader.adapters)
    return model


def _note_loaded(
    account: Account, settings: EngineSettings, core: EngineCore, draft: ModelRunner | None
) -> None:
    layout, capacity = core.backend.cache_layout, core.runner.capacity
    context_pages = layout.sequence_pages(capacity.max_model_len, settings.max_num_batched_tokens)
    cache = LiveCache(
        pool=core.cache.pool,
        page_bytes=layout.page_bytes,
        least_pages=capacity.pages if settings.kv_cache_memory_bytes else context_pages,
        most_pages=capacity.pages,
    )
    more_buffers = core.runner.dispatcher.store.nbytes
    if draft:  # Its cache never shrinks, so it counts among the buffers.
        more_buffers += draft.capacity.pages * draft.backend.cache_layout.page_bytes
    account.note_loaded(cache, more_buffers)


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


def _describe_cache(runner: ModelRunner, settings: EngineSettings) -> str:
    layout, pages = runner.backend.cache_layout, runner.capacity.pages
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


def _describe_draft(runner: ModelRunner, settings: EngineSettings) -> str:
    backend, capacity = runner.backend, runner.capacity
    cache = format_size(capacity.pages * backend.cache_layout.page_bytes)
    return (
        f"{settings.draft_model}; {backend.description}; for texts of {capacity.max_model_len:,} "
        f"tokens, with a cache of up to {cache}"
    )
