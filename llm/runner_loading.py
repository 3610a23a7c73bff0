"""Takes a model from its checkpoint to a runner: checks, memory, weights and the cache's size."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from llm.adapters import AdapterLoader
from llm.backends.device import Device
from llm.backends.select import refuse_unfit_ranks, select_backend
from llm.building import Builder, LoadedWeights, LocalBuilder
from llm.engine.proposers.draft_runner import DraftRunner
from llm.errors import LoadError, UnsupportedError
from llm.memory.footprint import Estimate, Footprint, footprint_of, tower_bytes
from llm.memory.ledger import Ledger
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
from llm.settings import EngineSettings
from llm.step import Adapter
from llm.vision_loading import VisionLoader
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.source import base_of
from llm.weights.model_name import ModelName
from llm.weights.reader import check_tensor_names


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
        self.settings = settings = _without_generation(settings) if config.pooling else settings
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
        settings, vision = self.settings, self.vision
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
        with draft_checks.naming_draft(draft.settings.model):
            draft_loaded = draft._load_weights()
        loaded = self._load_weights()
        capacity, draft_capacity = split_off_draft(
            self.settings,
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
            settings, kind = draft_checks.draft_settings(self.settings, model), self.device.kind
            draft_checks.refuse_other_backend(self.settings, kind, self.config)
            is_same_repo = ModelName.parse(model).place == self.checkpoint.name.place
            checkpoint = Checkpoint(model, self.checkpoint.commit if is_same_repo else None)
            refuse_oversized_gguf(settings, checkpoint, self.device, self._ledger)
            config = _read_runnable_config(settings, checkpoint)
            draft_checks.refuse_other_backend(settings, kind, config)
            self._draft = RunnerLoader(settings, self.device, checkpoint)
        return self._draft

    def _footprint(self) -> Footprint:
        return footprint_of(self.settings, self._selection, self.config, self.checkpoint)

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
