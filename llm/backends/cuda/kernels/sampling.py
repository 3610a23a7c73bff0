"""The sampling ops. Each row's settings are data, so one graph serves any mix of requests.

But for `adjust`, a program is one row, and ends at once if the row does not need it. No float is
summed by atomics, so every rank of a model draws the same token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm import step
from llm.ops import sampling as definitions
from llm.ops.sampling import SampleRows, SlotHistory

_BANNED_LOGIT = tl.constexpr(step.BANNED_LOGIT)
_NO_TOKEN = tl.constexpr(step.NO_TOKEN)
_NOT_GIVEN = tl.constexpr(definitions.NOT_GIVEN)
_IS_END = tl.constexpr(definitions.IS_END)
_GENERATED = tl.constexpr(definitions.GENERATED)
_MASKED_LOGIT = tl.constexpr(definitions.MASKED_LOGIT)
_LOWEST_EXPONENT = tl.constexpr(definitions.LOWEST_EXPONENT)
_NARROWEST = tl.constexpr(-definitions.LOWEST_EXPONENT / 2**definitions.HALVINGS)
_INFINITY = tl.constexpr(float("inf"))
# Most cut-offs lie above this exponent, and few tokens do.
_FIRST_CUT_OFF = tl.constexpr(-4.0)

_BLOCK = 4096
# A lone row has one multiprocessor, which needs many loads in flight.
_WARPS = 16


def adjust(
    source: Tensor, rows: SampleRows, history: SlotHistory | None, masks: Tensor | None
) -> Tensor:
    vocab, block = source.shape[1], _block(source)
    out = source.new_empty(len(rows.number), vocab)
    _adjust[len(out), triton.cdiv(vocab, block)](
        source,
        out,
        history.counts if history else None,
        history.biases if history else None,
        masks,
        rows.given,
        rows.source_row,
        rows.slot,
        rows.depth,
        rows.guess,
        rows.is_penalized,
        rows.repetition,
        rows.presence,
        rows.frequency,
        rows.bans_end,
        rows.mask_row,
        source.stride(0),
        0 if masks is None else masks.stride(0),
        vocab,
        block,
        num_warps=_WARPS,
    )
    return out


def find_largest(logits: Tensor, rows: SampleRows) -> tuple[Tensor, Tensor]:
    largest, tokens = logits.new_empty(len(logits)), logits.new_empty(len(logits))
    _find_largest[(len(logits),)](
        logits, rows.given, largest, tokens, logits.shape[1], _block(logits), num_warps=_WARPS
    )
    return largest, tokens


def find_cut_off(
    logits: Tensor, rows: SampleRows, largest: Tensor, lowest: Tensor, is_top_p: bool
) -> Tensor:
    cut_offs = logits.new_empty(len(logits))
    _find_cut_off[(len(logits),)](
        logits,
        logits.new_empty(logits.shape),
        rows.given,
        rows.temperature,
        rows.top_p if is_top_p else rows.top_k,
        largest,
        lowest,
        cut_offs,
        logits.shape[1],
        is_top_p,
        _block(logits),
        num_warps=_WARPS,
    )
    return cut_offs


def draw(
    logits: Tensor, rows: SampleRows, largest: Tensor, greedy: Tensor, cut_offs: Tensor
) -> Tensor:
    tokens = logits.new_empty(len(logits))
    _draw[(len(logits),)](
        logits,
        rows.temperature,
        rows.cut_off,
        rows.draw,
        largest,
        greedy,
        cut_offs,
        tokens,
        logits.shape[1],
        _block(logits),
        num_warps=_WARPS,
    )
    return tokens


def accept(drawn: Tensor, rows: SampleRows, history: SlotHistory) -> Tensor:
    out = drawn.new_empty(len(drawn), 2)
    _accept[(len(drawn),)](
        drawn,
        rows.given,
        rows.slot,
        rows.depth,
        rows.guess,
        history.counts,
        history.latest,
        out,
        history.counts.shape[1],
        num_warps=1,
    )
    return out


def score(logits: Tensor, rows: SampleRows, tokens: Tensor, count: int) -> Tensor:
    vocab, block = logits.shape[1], _block(logits)
    out = logits.new_empty(len(tokens), 1 + count, 2)
    _score[(len(tokens),)](
        logits,
        rows.logits_row,
        rows.top_count,
        tokens,
        out,
        logits.stride(0),
        tokens.stride(0),
        vocab,
        1 + count,
        triton.next_power_of_2(1 + count),
        triton.next_power_of_2(triton.cdiv(vocab, block)),
        block,
        num_warps=_WARPS,
    )
    return out


def _block(logits: Tensor) -> int:
    assert logits.dtype == torch.float32
    return min(_BLOCK, int(triton.next_power_of_2(logits.shape[1])))


@triton.jit
def _adjust(
    source: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    given: tl.tensor,
    source_rows: tl.tensor,
    slots: tl.tensor,
    depths: tl.tensor,
    guesses: tl.tensor,
    is_penalized: tl.tensor,
    repetitions: tl.tensor,
    presences: tl.tensor,
    frequencies: tl.tensor,
    bans_end: tl.tensor,
    mask_rows: tl.tensor,
    source_stride: tl.tensor,
    mask_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if tl.load(given + row) != _NOT_GIVEN:
        return
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    logits = tl.load(source + _integer(source_rows + row) * source_stride + tokens, inside, 0.0)
    if counts is not None:  # noqa: SIM102, since Triton decides this one as it compiles.
        if tl.load(is_penalized + row) > 0:
            places = _integer(slots + row) * VOCAB + tokens
            entries = tl.load(counts + places, inside, 0)
            guessing_row = row - _integer(depths + row) + 1
            while guessing_row <= row:
                entries += tl.where(tokens == _integer(guesses + guessing_row), _GENERATED, 0)
                guessing_row += 1
            repetition = tl.load(repetitions + row)
            repeated = tl.where(logits > 0, logits / repetition, logits * repetition)
            logits = tl.where((entries | _IS_END) != _IS_END, repeated, logits)
            count = (entries // _GENERATED).to(tl.float32)
            penalties = tl.load(frequencies + row) * count
            penalties += tl.load(presences + row) * tl.minimum(count, 1.0)
            logits += tl.load(biases + places, inside, 0.0) - penalties
            if tl.load(bans_end + row) > 0:
                logits = tl.where((entries & _IS_END) != 0, _BANNED_LOGIT, logits)
    if masks is not None:
        mask_row = _integer(mask_rows + row)
        if mask_row >= 0:
            packed = tl.load(masks + mask_row * mask_stride + tokens // 8, inside, 0).to(tl.int32)
            is_masked = ((packed >> (tokens % 8)) & 1) == 0
            logits = tl.where(is_masked & _is_finite(logits), _MASKED_LOGIT, logits)
    tl.store(out + row.to(tl.int64) * VOCAB + tokens, logits, inside)


@triton.jit
def _find_largest(
    logits: tl.tensor,
    given: tl.tensor,
    largest: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if tl.load(given + row) != _NOT_GIVEN:
        return
    logits += row.to(tl.int64) * VOCAB
    # Each lane keeps its own best, so the loop has no reduction.
    best = tl.full([BLOCK], -_INFINITY, tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    faults = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.load(logits + places, places < VOCAB, _MASKED_LOGIT)
        best_tokens = tl.where(values > best, places, best_tokens)
        best = tl.where(values > best, values, best)
        faults = tl.where(_is_finite(values), faults, 1)
    top = tl.max(best)
    token = tl.min(tl.where(best == top, best_tokens, VOCAB))
    tl.store(largest + row, top)
    tl.store(tokens + row, tl.where(tl.max(faults) > 0, _NO_TOKEN, token).to(tl.float32))


@triton.jit
def _find_cut_off(
    logits: tl.tensor,
    candidates: tl.tensor,
    given: tl.tensor,
    temperatures: tl.tensor,
    settings: tl.tensor,
    largests: tl.tensor,
    lowests: tl.tensor,
    cut_offs: tl.tensor,
    VOCAB: tl.constexpr,
    IS_TOP_P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Brackets the cut-off, and then bisects among only the logits inside the bracket."""
    row = tl.program_id(0)
    lowest, target = tl.load(lowests + row), tl.load(settings + row)
    if (tl.load(given + row) != _NOT_GIVEN) | (target >= (1 if IS_TOP_P else VOCAB)):
        tl.store(cut_offs + row, lowest)
        return
    logits += row.to(tl.int64) * VOCAB
    candidates += row.to(tl.int64) * VOCAB
    largest, temperature = tl.load(largests + row), tl.load(temperatures + row)
    if IS_TOP_P:
        target *= _measure(logits, VOCAB, largest, temperature, lowest, IS_TOP_P, BLOCK)
    # The cut-off is at least `low`. The tokens from `high` up measure `above`, which is too little.
    low, high = tl.full([], _FIRST_CUT_OFF, tl.float32), tl.full([], _INFINITY, tl.float32)
    above = tl.zeros([], tl.float32)
    found = _measure(logits, VOCAB, largest, temperature, low, IS_TOP_P, BLOCK)
    while (found < target) & (low > _LOWEST_EXPONENT):
        high = low
        above = found
        low *= 2
        found = _measure(logits, VOCAB, largest, temperature, low, IS_TOP_P, BLOCK)
    count = _gather(logits, VOCAB, candidates, largest, temperature, low, high, BLOCK)
    width = tl.minimum(high, 0.0) - low
    while (count > 1) & (width > _NARROWEST):
        width *= 0.5
        middle = low + width
        found = above + _measure(candidates, count, largest, temperature, middle, IS_TOP_P, BLOCK)
        if found >= target:
            low = middle
        else:
            high = middle
            above = found
        count = _gather(candidates, count, candidates, largest, temperature, low, high, BLOCK)
    tl.store(cut_offs + row, tl.maximum(low, lowest))


@triton.jit
def _draw(
    logits: tl.tensor,
    temperatures: tl.tensor,
    lowests: tl.tensor,
    draws: tl.tensor,
    largests: tl.tensor,
    greedy: tl.tensor,
    cut_offs: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    temperature, token = tl.load(temperatures + row), tl.load(greedy + row)
    if (temperature == 0) | (token == _NO_TOKEN):
        tl.store(tokens + row, token)
        return
    logits += row.to(tl.int64) * VOCAB
    largest = tl.load(largests + row)
    cut_off = tl.maximum(tl.load(cut_offs + row), tl.load(lowests + row))
    total = _measure(logits, VOCAB, largest, temperature, cut_off, True, BLOCK)
    target = tl.load(draws + row) * total
    # Rounding may overshoot, so this stops at the last block that holds any mass.
    start, chosen = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    passed, before = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    while (start < VOCAB) & (passed <= target):
        exponents = (_load_block(logits, start, VOCAB, BLOCK) - largest) / temperature
        mass = tl.sum(tl.where(exponents >= cut_off, tl.exp(exponents), 0.0))
        if mass > 0:
            chosen = start
            before = passed
        passed += mass
        start += BLOCK
    places = chosen + tl.arange(0, BLOCK)
    exponents = (_load_block(logits, chosen, VOCAB, BLOCK) - largest) / temperature
    is_kept = exponents >= cut_off
    ends = before + tl.cumsum(tl.where(is_kept, tl.exp(exponents), 0.0))
    first_past = tl.min(tl.where(is_kept & (ends > target), places, VOCAB))
    last_kept = tl.max(tl.where(is_kept, places, 0))
    tl.store(tokens + row, tl.minimum(first_past, last_kept).to(tl.float32))


@triton.jit
def _accept(
    drawn: tl.tensor,
    given: tl.tensor,
    slots: tl.tensor,
    depths: tl.tensor,
    guesses: tl.tensor,
    counts: tl.tensor,
    latest: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = tl.load(given + row)
    stands = token == _NOT_GIVEN
    if stands:
        token = tl.load(drawn + row)
    depth = _integer(depths + row)
    guessing_row = row - depth + 1
    while guessing_row <= row:
        stands = stands & (tl.load(drawn + guessing_row - 1) == tl.load(guesses + guessing_row))
        guessing_row += 1
    if stands:
        slot, known = _integer(slots + row), tl.maximum(token, 0.0).to(tl.int32)
        tl.atomic_add(counts + slot * VOCAB + known, _GENERATED)  # A draft may repeat a token.
        if depth == 0:
            tl.store(latest + slot, known)
    tl.store(out + 2 * row, token)
    tl.store(out + 2 * row + 1, stands.to(tl.float32))


@triton.jit
def _score(
    logits: tl.tensor,
    logits_rows: tl.tensor,
    top_counts: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    VOCAB: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps each block's largest unlisted logit, so listing a token reads only its own block."""
    row = tl.program_id(0)
    top_count = tl.load(top_counts + row)
    if top_count < 0:
        return
    logits += _integer(logits_rows + row) * logits_stride
    chosen = tl.load(logits + tl.maximum(_integer(tokens + row * tokens_stride), 0))
    blocks = tl.arange(0, PADDED_BLOCKS)
    maxima = tl.full([PADDED_BLOCKS], -_INFINITY, tl.float32)
    larger = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        values = _load_block(logits, start, VOCAB, BLOCK)
        maxima = tl.where(blocks == start // BLOCK, tl.max(values), maxima)
        larger += (values > chosen).to(tl.int32)
    largest = tl.max(maxima)
    log_total = tl.log(_measure(logits, VOCAB, largest, 1.0, -_INFINITY, True, BLOCK))

    places = tl.arange(0, PADDED_PAIRS)
    numbers = tl.where(places == 0, tl.sum(larger) + 1, 0)
    listed = tl.where(places == 0, chosen, largest)
    last_value, last_token = tl.full([], _INFINITY, tl.float32), tl.full([], -1, tl.int32)
    place = tl.full([], 1, tl.int32)
    while (place <= top_count) & (place < PAIRS):
        value = tl.max(maxima)
        best_block = tl.min(tl.where(maxima == value, blocks, PADDED_BLOCKS - 1))
        ids = best_block * BLOCK + tl.arange(0, BLOCK)
        values = _load_block(logits, best_block * BLOCK, VOCAB, BLOCK)
        is_next = (values == value) & (ids > tl.where(value < last_value, -1, last_token))
        last_value = value
        last_token = tl.min(tl.where(is_next, ids, VOCAB - 1))
        is_left = (values < value) | ((values == value) & (ids > last_token))
        left = tl.max(tl.where(is_left, values, -_INFINITY))
        maxima = tl.where(blocks == best_block, left, maxima)
        numbers = tl.where(places == place, last_token, numbers)
        listed = tl.where(places == place, value, listed)
        place += 1
    out += (row * PAIRS + places) * 2
    tl.store(out, numbers.to(tl.float32), places < PAIRS)
    tl.store(out + 1, listed - largest - log_total, places < PAIRS)


@triton.jit
def _measure(
    logits: tl.tensor,
    count: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    cut_off: tl.tensor,
    IS_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mass of the tokens at or above a cut-off, or else their number."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        exponents = (_load_block(logits, start, count, BLOCK) - largest) / temperature
        sums += tl.where(exponents >= cut_off, tl.exp(exponents) if IS_MASS else 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _gather(
    logits: tl.tensor,
    count: tl.tensor,
    to: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copies the logits with exponents in [low, high), perhaps in place, and counts them."""
    gathered = tl.zeros([], tl.int32)
    for start in range(0, count, BLOCK):
        values = _load_block(logits, start, count, BLOCK)
        exponents = (values - largest) / temperature
        is_inside = (exponents >= low) & (exponents < high)
        found = tl.sum(is_inside.to(tl.int32))
        if found > 0:
            places = gathered + tl.cumsum(is_inside.to(tl.int32)) - 1
            tl.debug_barrier()  # Every warp has read its part before any is overwritten.
            tl.store(to + places, values, is_inside)
        gathered += found
    tl.debug_barrier()
    return gathered


@triton.jit
def _load_block(
    logits: tl.tensor, start: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    places = start + tl.arange(0, BLOCK)
    return tl.load(logits + places, places < count, -_INFINITY)


@triton.jit
def _integer(pointer: tl.tensor) -> tl.tensor:
    """A field of `SampleRows`, wide enough to be multiplied by the size of the vocabulary."""
    return tl.load(pointer).to(tl.int64)


@triton.jit
def _is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < _INFINITY
