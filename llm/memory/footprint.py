"""Estimates what a model will take, from its config and the sizes of its files.

Where it is in doubt it errs low, since an estimate can refuse a load.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from llm.backends.rounding import bits_of
from llm.backends.select import DTYPES, WEIGHT_BITS, Selection, Storage
from llm.backends.tensors.backend import kv_bytes
from llm.backends.tensors.weights import WEIGHTS_AT_ONCE
from llm.cache.layout import CacheLayout
from llm.memory.ledger import Need
from llm.models.config import ModelConfig
from llm.runner.capacity import DRAFT_STEP_TOKENS, cache_demand
from llm.settings import EngineSettings
from llm.step import SPARE_LOGITS
from llm.weights.checkpoint import Checkpoint
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix

_FLOAT32_BYTES = 4
_CODE_BITS = (8, 4, 3, 2)
_SCALE_BITS = 0.25  # About what a quantized checkpoint's scales add to each weight.


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Of one rank, or of all that share the device's memory."""

    weights: dict[str, int]  # For each `quantization` that the back end has.
    layout: CacheLayout
    has_true_layout: bool = True  # The fallback's is a guess until the model has run.
    token_bytes: int  # The activations of one token of a step.
    vocab_size: int
    samples_on_card: bool = False  # Then each slot has a count and a bias for every token.
    host_bytes: int  # What a load onto a card takes on the host meanwhile.
    is_mapped: bool = False  # The weights are used in their files, without a copy.
    ranks: int = 1  # How many it counts.

    def together(self, ranks: int) -> "Footprint":
        """That of so many ranks on one machine."""
        return replace(
            self,
            weights={name: ranks * nbytes for name, nbytes in self.weights.items()},
            layout=self.layout.together(ranks),
            ranks=ranks,
        )

    def buffers(self, slots: int, step_tokens: int) -> int:
        """The logits and one step. Graphs are left out, since a model can run without them."""
        rows = slots + SPARE_LOGITS + (2 * slots if self.samples_on_card else 0)
        logits = rows * self.vocab_size * _FLOAT32_BYTES
        return self.ranks * (logits + step_tokens * self.token_bytes)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A model and any draft model, whose need follows from the settings."""

    model: Footprint
    draft: Footprint | None
    slots: int
    context: int  # Unless the settings name one.
    adapter_bytes: int = 0
    tower_bytes: int = 0

    def need(self, settings: EngineSettings) -> Need:
        context = settings.max_model_len or self.context
        step_tokens = min(settings.max_num_batched_tokens, self.slots * context)
        weights = self.model.weights[settings.quantization] + self.adapter_bytes + self.tower_bytes
        buffers = self.model.buffers(self.slots, step_tokens)
        if draft := self.draft:
            weights += draft.weights[settings.draft_quantization]
            buffers += draft.buffers(self.slots, DRAFT_STEP_TOKENS)
        cache = cache_demand(
            settings,
            self.model.layout,
            slots=self.slots,
            context=context,
            draft_layout=draft.layout if draft else None,
        )
        return Need(weights=weights, buffers=buffers, cache=cache, adapters=self.adapter_bytes)


def footprint_of(
    settings: EngineSettings, selection: Selection, config: ModelConfig, checkpoint: Checkpoint
) -> Footprint:
    """Each rank has a card to itself, but all ranks on CPUs share the machine's memory."""
    decoder, storage = selection.decoder, selection.storage
    if not (decoder and storage):
        return _fallback_footprint(settings, config, checkpoint)
    weights = decoder.weights
    choices = WEIGHT_BITS if storage.has_codes else {"none": WEIGHT_BITS["none"]}
    largest = max(each.inputs * each.outputs for each in weights.matrices)
    stored = checkpoint.stored_bytes() if config.is_quantized and storage.has_codes else None
    coded = checkpoint.coded_gguf_bytes() if storage.has_codes else None
    coded = coded and int(coded * _share(weights))
    own = Footprint(
        weights={
            name: coded or _weight_bytes(weights, storage, bits, stored)
            for name, bits in choices.items()
        },
        layout=CacheLayout(decoder.states, storage.kv_bytes),
        token_bytes=_widest(weights) * storage.activation_bytes,
        vocab_size=decoder.output_width,
        samples_on_card=storage.samples_on_card,
        host_bytes=min(largest, WEIGHTS_AT_ONCE) * _FLOAT32_BYTES * decoder.rank.count,
    )
    return own.together(storage.sharing_ranks)


def tower_bytes(weights: DeclaredWeights, selection: Selection) -> int:
    """No setting quantizes a vision tower."""
    assert selection.storage
    return _weight_bytes(weights, selection.storage, WEIGHT_BITS["none"], stored=None)


def _widest(weights: DeclaredWeights) -> int:
    """The most values that one matmul reads and writes for a token. Logits are counted apart."""
    inner = (x for x in weights.matrices if x.role != "vocabulary" and x is not weights.head)
    return max((each.active * (each.inputs + each.outputs) for each in inner), default=0)


def _weight_bytes(weights: DeclaredWeights, storage: Storage, bits: int, stored: int | None) -> int:
    """`stored` is the size of a quantized checkpoint's files."""
    matrices = _distinct(weights)

    def dense(some: list[Matrix]) -> int:
        return sum(x.count * storage.matrix_bytes(x, bits_of(x.role, bits)) for x in some)

    vectors = sum(prod(each.shape) for each in weights.vectors) * _FLOAT32_BYTES
    if not stored:
        return vectors + dense(matrices)
    # The files may also hold towers that are never read. So their size only tells how wide the
    # codes are, and the specs tell how many there are.
    coded = [each for each in matrices if each.role == "plain"]
    others = [each for each in matrices if each.role != "plain"]
    stored_for_codes = stored - 2 * _count(each.whole for each in others)
    all_codes = _count(each.whole for each in coded)
    width = next((each for each in _CODE_BITS if all_codes * each / 8 <= stored_for_codes), 8)
    own_codes = int(_count(coded) * (min(width, bits) + _SCALE_BITS) / 8)
    return min(stored, vectors + dense(others) + own_codes)


def _distinct(weights: DeclaredWeights) -> list[Matrix]:
    return [x for x in weights.matrices if not (weights.is_tied and x is weights.head)]


def _count(matrices: Iterable[Matrix]) -> int:
    return sum(each.count * each.inputs * each.outputs for each in matrices)


def _share(weights: DeclaredWeights) -> float:
    """The rank's part of the model's weights."""
    return _count(_distinct(weights)) / _count(each.whole for each in _distinct(weights))


def _fallback_footprint(
    settings: EngineSettings, config: ModelConfig, checkpoint: Checkpoint
) -> Footprint:
    from llm.backends.transformers_classes import outline

    found = outline(config, DTYPES[settings.dtype], checkpoint.stored_bytes())
    weights = found.parameters * found.dtype.itemsize
    return Footprint(
        weights={"none": weights},
        layout=CacheLayout(found.states, partial(kv_bytes, found.dtype)),
        has_true_layout=False,
        token_bytes=found.widest * found.dtype.itemsize,
        vocab_size=config.vocab_size,
        host_bytes=0 if found.is_mapped else weights,
        is_mapped=found.is_mapped,
    )
