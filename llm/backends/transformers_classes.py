"""The `transformers` back end: that library's model classes, with our paged attention inside."""

import copy
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from llm.backends.device import Device
from llm.backends.tensors.backend import TensorBackend
from llm.backends.tensors.sampler import StepLogits
from llm.cache.specs import KvState, Window
from llm.errors import LoadError, UnsupportedError, first_line
from llm.models.config import ModelConfig
from llm.models.rope import rope_kinds
from llm.ops.attention import attend
from llm.ops.context import EagerContext
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import PAGE_TOKENS, Chunk, SlotTable
from llm.weights.checkpoint import Checkpoint
from llm.weights.reader import listed

_ATTENTION = "hotslot"
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_LAYER_NAMES = {
    "chunked_attention": "chunked attention",
    "conv": "convolution",
    "linear_attention": "Mamba or linear attention",
}
# A wrapper's other models, which text never passes through.
_TOWERS = re.compile(r"vision|visual|audio|(multi_modal|mm)_projector")
_PROBE_TOKENS = 12
_PROBE_CHUNK_TOKENS = 3
# As a share of the logits' spread. In most models rounding stays far below it.
_PROBE_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.15}
# Others magnify it, and may differ by this many times what rounding their embeddings does.
_PROBE_ROUNDINGS = 2

# Queries, keys and values, each [token, head, dim].
Heads = tuple[Tensor, Tensor, Tensor]
# Takes the class's attention module, its heads, and the options that it passes with them.
Attend = Callable[[Any, Heads, dict[str, Any]], Tensor]
# The running pass's. Not every class hands its keyword arguments down to its attention.
_ATTEND: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The step's tokens come as one sequence, [1, head, token, dim]."""
    if attention_mask is not None:
        raise LoadError(f"{type(module).__name__} makes its own mask, which is not supported")
    queries, keys, values = (each[0].transpose(0, 1) for each in (q, k, v))
    return _ATTEND.get()(module, (queries, keys, values), options)[None], None


AttentionInterface.register(_ATTENTION, _attention)


def refuse_unfit(config: ModelConfig) -> None:
    """Raises `UnsupportedError` with the feature that this back end lacks. Needs no weights."""
    if "longrope" in rope_kinds(config.text):
        raise UnsupportedError("LongRoPE, whose factors follow each request's length")
    if others := set(getattr(config.text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        kind = min(others)
        raise UnsupportedError(f"{_LAYER_NAMES.get(kind, kind)} layers")
    model = _build_without_weights(config)
    modules = list(model.get_decoder().modules())
    if any(isinstance(each, torch.nn.Conv1d) for each in modules):
        raise UnsupportedError("recurrent or convolution layers")
    if {each.is_causal for each in modules if hasattr(each, "is_causal")} == {False}:
        raise UnsupportedError("attention that is not causal")
    if not model.is_backend_compatible():
        raise UnsupportedError(f"the class {type(model).__name__}, whose attention is built in")


class Outline(NamedTuple):
    """What a model's memory follows from, as far as it is known without the weights."""

    parameters: int
    dtype: torch.dtype
    is_mapped: bool  # The files have that type, so transformers uses their pages without a copy.
    widest: int  # The most values that one matmul reads and writes for a token.
    states: list[KvState]  # By the config. The load finds the true ones.


def outline(config: ModelConfig, dtype: torch.dtype | None, stored_bytes: int | None) -> Outline:
    model, text = _build_without_weights(config), config.text
    parameters = sum(each.numel() for each in model.parameters())
    is_float32 = (stored_bytes or 0) >= parameters * torch.float32.itemsize
    dtype = dtype or (torch.float32 if is_float32 else torch.bfloat16)
    linears = [x for x in model.get_decoder().modules() if isinstance(x, torch.nn.Linear)]
    widths = (x.in_features + x.out_features for x in linears if x.out_features < text.vocab_size)
    return Outline(
        parameters=parameters,
        dtype=dtype,
        is_mapped=dtype == (torch.float32 if is_float32 else config.whole.dtype),
        widest=max(widths, default=text.hidden_size),
        states=[_likely_state(text, layer) for layer in range(text.num_hidden_layers)],
    )


def _likely_state(text: Any, layer: int) -> KvState:
    own = text.per_layer_config[layer]
    dim = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
    heads = 1 if getattr(own, "multi_query", False) else own.num_attention_heads
    window = _window_in_mask(own, layer)
    return KvState(
        kv_heads=getattr(own, "num_key_value_heads", None) or heads,
        key_dim=dim,
        value_dim=dim,
        window=Window(window) if window else None,
    )


def _auto_class(config: ModelConfig) -> Any:
    if type(config.whole) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config.whole) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise UnsupportedError("an architecture that has no class for generating text")


def _build_without_weights(config: ModelConfig) -> Any:
    auto_class = _auto_class(config)
    try:
        with torch.device("meta"):
            return auto_class.from_config(
                copy.deepcopy(config.whole), attn_implementation="eager", trust_remote_code=False
            )
    except Exception as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UnsupportedError(f"a config that its class rejects ({reason})") from error


class TransformersBackend(TensorBackend):
    name = "transformers"

    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, device: Device, dtype: torch.dtype | None
    ) -> None:
        self._config = config
        dtype = dtype or (torch.float32 if checkpoint.is_float32() else torch.bfloat16)
        # A layer has about 12 h^2 weights, and a key costs 2 h multiplications.
        self.attention_break_even = 6.0 * config.text.hidden_size
        try:
            self._model = _load(checkpoint, config, dtype).to(device.kind)
            self._model.set_attn_implementation(_ATTENTION)
            self._states = self._find_states(device)
            super().__init__(device, list(self._states), dtype)
            self._probe()
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"'{config.model_type}' cannot run: {first_line(error)}") from error

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        context = self._eager_context(batch)
        inputs, paged = context.inputs, partial(_attend_paged, context, iter(self._states))
        return StepLogits(self._forward(inputs.tokens, inputs.positions, inputs.logit_rows, paged))

    @torch.no_grad()
    def _forward(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: Attend) -> Tensor:
        previous = _ATTEND.set(attend)
        try:
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=kept,
            ).logits
        finally:
            _ATTEND.reset(previous)  # Otherwise the thread would keep a retired model's cache.
        return logits[0].float()

    def _find_states(self, device: Device) -> list[KvState]:
        """Runs one token, and describes each attention that it meets, in order."""
        states = []

        def note(module: Any, heads: Heads, options: dict[str, Any]) -> Tensor:
            queries, keys, values = heads
            layer = getattr(module, "layer_idx", 0)
            window = options.get("sliding_window") or _window_in_mask(self._config.text, layer)
            states.append(
                KvState(
                    kv_heads=keys.shape[1],
                    key_dim=keys.shape[2],
                    value_dim=values.shape[2],
                    window=Window(window) if window else None,
                )
            )
            return queries.new_zeros(*queries.shape[:2], values.shape[2])

        zero = device.zeros([1], torch.long)
        self._forward(zero, zero, zero, note)
        if not states:
            raise LoadError(f"'{self._config.model_type}' has no attention that can be replaced")
        return states

    def _probe(self) -> None:
        """Refuses a model that would silently answer wrongly, or let requests reach each other."""
        name, tables = self._config.model_type, self.cache_layout.tables
        text = np.arange(_PROBE_TOKENS) * 37 % self._config.vocab_size
        slots = SlotTable(3, PAGE_TOKENS, self._config.vocab_size, tables)
        slots.tokens[0, : len(text)] = text
        slots.page_tables.flat[:] = np.arange(slots.page_tables.size)
        self.allocate(slots, pages=slots.page_tables.size)
        found = self._logits_between_nans()
        if found.isnan().any():
            raise LoadError(f"'{name}' mixes tokens outside its attention, or gives NaN")
        expected, rounded = self._own_logits(self._device.upload(text))
        tolerance = max(
            _PROBE_TOLERANCE[self._dtype] * _spread(expected),
            _PROBE_ROUNDINGS * _spread(rounded - expected),
        )
        if not _spread(found - expected) <= tolerance:
            raise LoadError(
                f"'{name}' gives other answers on paged attention than on its own: it is not a "
                "causal, attention-only model"
            )

    def _logits_between_nans(self) -> Tensor:
        """Runs slot 0 in chunks between two requests of NaNs, which even a faint leak spreads."""
        size, found = _PROBE_CHUNK_TOKENS, []

        def poison(module: Any, inputs: Any, embeddings: Tensor) -> None:
            embeddings[:, :size] = embeddings[:, -size:] = torch.nan

        with self._model.get_input_embeddings().register_forward_hook(poison):
            for start in range(0, _PROBE_TOKENS, size):
                chunk = Chunk(slot=0, start=start, length=size, logits=size, is_prompt=True)
                chunks = [replace(chunk, slot=1, logits=0), chunk, replace(chunk, slot=2, logits=0)]
                found.append(self.run_eager(ForwardBatch(chunks, Bucket(3 * size))))
        return torch.cat(tuple(found))

    @torch.no_grad()
    def _own_logits(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """With the class's own attention: as it is, and with a rounding error in each embedding."""

        def round_off(module: Any, inputs: Any, embeddings: Tensor) -> None:
            embeddings[..., 0::2] *= 1 + torch.finfo(self._dtype).eps
            embeddings[..., 1::2] *= 1 - torch.finfo(self._dtype).eps

        run = partial(self._model, input_ids=text[None], use_cache=False)
        self._model.set_attn_implementation("eager")
        exact = run().logits[0].float()
        with self._model.get_input_embeddings().register_forward_hook(round_off):
            rounded = run().logits[0].float()
        self._model.set_attn_implementation(_ATTENTION)
        return exact, rounded


def _attend_paged(
    context: EagerContext,
    states: Iterator[KvState],
    module: Any,
    heads: Heads,
    options: dict[str, Any],
) -> Tensor:
    scale = options.get("scaling") or heads[0].shape[-1] ** -0.5
    return attend(context, next(states), heads, scale, options.get("softcap"), options.get("s_aux"))


def _window_in_mask(config: Any, layer: int) -> int | None:
    """Some classes leave the window to the mask, which is never built here."""
    if not hasattr(type(config), "sliding_window"):  # The class ignores it, if config.json has one.
        return None
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def _spread(logits: Tensor) -> float:
    return float(logits.std(dim=-1).mean())


def _load(checkpoint: Checkpoint, config: ModelConfig, dtype: torch.dtype) -> Any:
    model, report = _auto_class(config).from_pretrained(
        checkpoint.folder,
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Its own error names no tensor.
    )
    missing, unread = (
        sorted(name for name in report[kind] if not _TOWERS.search(name))
        for kind in ("missing_keys", "unexpected_keys")
    )
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise LoadError(f"{name} has shape {list(stored)}, but config.json implies {list(implied)}")
    if missing:
        raise LoadError(f"the weights lack {listed(missing)}, which config.json implies")
    if unread:
        raise LoadError(f"the weights hold {listed(unread)}, which config.json has no use for")
    return model
