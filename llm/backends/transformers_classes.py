"""The `transformers` back end: that library's model classes, with our paged attention inside."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AutoModelForCausalLM

from llm.backends.device import Device
from llm.backends.tensors.backend import TensorBackend
from llm.backends.tensors.sampler import StepLogits
from llm.cache.specs import KvState, State, Window
from llm.errors import LoadError, first_line
from llm.models.config import ModelConfig
from llm.models.rope import rope_kinds
from llm.ops.attention import attend
from llm.ops.context import EagerContext
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import PAGE_TOKENS, Chunk, SlotTable
from llm.weights.checkpoint import Checkpoint

_ATTENTION = "hotslot"
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_PROBE_TOKENS = 12
# As a share of the logits' spread. Rounding stays far below it, and a wrong result far above.
_PROBE_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.15}

Attend = Callable[..., Tensor]


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """The step's tokens come as one sequence, [1, head, token, dim]."""
    return attend(module, tuple(x[0].transpose(0, 1) for x in (q, k, v)), options)[None], None


AttentionInterface.register(_ATTENTION, _attention)


def refuse_unfit(config: ModelConfig) -> None:
    """Refuses what the config alone shows that this back end cannot run."""
    if "longrope" in rope_kinds(config.text):
        raise LoadError("the transformers back end cannot give each request its LongRoPE factors")
    if others := set(getattr(config.text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        kind = min(others).replace("linear_attention", "Mamba or linear attention")
        raise LoadError(
            f"'{config.model_type}' has {kind} layers, which the transformers back end cannot run"
        )
    if type(config.whole) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"transformers has no text-only class for '{config.model_type}'")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config.whole)]
    if not model_class.is_backend_compatible():
        raise LoadError(f"transformers' class {model_class.__name__} cannot take another attention")


class TransformersBackend(TensorBackend):
    name = "transformers"

    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, device: Device, dtype: torch.dtype | None
    ) -> None:
        self._config = config.text
        dtype = dtype or (torch.float32 if checkpoint.is_float32() else torch.bfloat16)
        self.attention_break_even = 6.0 * config.text.hidden_size
        try:
            self._model = _load(checkpoint, dtype).to(device.kind)
            text = device.upload(np.arange(_PROBE_TOKENS) * 37 % config.vocab_size)
            with torch.no_grad():
                expected = self._model(text[None], use_cache=False).logits[0].float()
            self._model.set_attn_implementation(_ATTENTION)
            self._states = self._find_states(device)
            super().__init__(device, self._states, dtype)
            self._check_against(text, expected)
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"'{config.model_type}' cannot run: {first_line(error)}") from error

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        context = self._eager_context(batch)
        inputs, attend = context.inputs, partial(_attend, context, iter(self._states))
        return StepLogits(self._forward(inputs.tokens, inputs.positions, inputs.logit_rows, attend))

    @torch.no_grad()
    def _forward(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: Attend) -> Tensor:
        logits: Tensor = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=kept,
            attend=attend,
        ).logits
        return logits[0].float()

    def _window_of(self, module: Any) -> int | None:
        """Some classes leave the window to the mask, which is never built here."""
        kinds = getattr(self._config, "layer_types", None)
        slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
        return getattr(self._config, "sliding_window", None) if slides else None

    def _find_states(self, device: Device) -> list[State]:
        states: list[State] = []

        def note(module: Any, new: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
            queries, keys, values = new
            window = options.get("sliding_window") or self._window_of(module)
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

    def _check_against(self, text: Tensor, expected: Tensor) -> None:
        """A model that mixes tokens outside its attention would silently answer wrongly."""
        tables = self.cache_layout.tables
        slots = SlotTable(2, PAGE_TOKENS, self._config.vocab_size, tables)
        slots.tokens[0, : len(text)] = text.cpu().numpy()
        slots.page_tables.flat = np.arange(2 * tables)
        self.allocate(slots, pages=2 * tables)
        found = []
        for start, end in itertools.pairwise(range(0, len(text) + 1, 3)):
            chunks = [Chunk(1, start, 3, 0, True), Chunk(0, start, end - start, 3, True)]
            found.append(self.run_eager(ForwardBatch(chunks, Bucket(6))).values)
        error, spread = (x.std(dim=-1).mean() for x in (torch.cat(found) - expected, expected))
        if not error <= _PROBE_TOLERANCE[self._dtype] * spread:
            raise LoadError(
                f"'{self._config.model_type}' gives other answers on paged attention than on its "
                "own: it is not a causal, attention-only model"
            )


def _attend(
    context: EagerContext, states: Any, module: Any, new: Any, options: dict[str, Any]
) -> Tensor:
    scale = options.get("scaling") or new[0].shape[-1] ** -0.5
    return attend(context, next(states), new, scale, options.get("softcap"), options.get("s_aux"))


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"the weights lack {missing[0]}")
    return model
