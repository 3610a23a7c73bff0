"""The ops that turn a step's logits into tokens and logprobs, without a wait for the host.

A token's exponent is its logit, less its row's largest, over the temperature. Each filter is a
cut-off on the exponents, so tokens that tie at a cut-off are all kept, and nothing is sorted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from llm.ops.table import ForwardContext, op
from llm.step import BANNED_LOGIT, NO_TOKEN

# A token with a lower exponent is too rare ever to be drawn.
LOWEST_EXPONENT = -64.0
# After this many halvings, a cut-off is as exact as a weight in float32.
HALVINGS = 30
# An entry of `SlotHistory.counts` has two flags, and above them a count.
IN_PROMPT, IS_END, GENERATED = 1, 2, 4
MASKED_LOGIT = -torch.finfo(torch.float32).max
NOT_GIVEN = -1


class SampleRows(NamedTuple):
    """What to do with each row. All are float32, so that one copy brings them to the device."""

    number: Tensor  # 0, 1, 2 and so on.
    logits_row: Tensor  # Its row of the model's logits.
    source_row: Tensor  # Its row of the logits to draw from, which a processor may have edited.
    slot: Tensor
    given: Tensor  # The token to score, or NOT_GIVEN if it is to be drawn. Padding gives 0.
    top_count: Tensor  # How many of the likeliest tokens to list, or -1 for no logprobs at all.
    # A draft's rows follow the one before the draft. Each stands if all the guesses so far do.
    depth: Tensor  # How many guesses its logits depend on.
    guess: Tensor  # The newest of them.
    is_penalized: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    bans_end: Tensor
    mask_row: Tensor  # -1 if it has no mask.
    temperature: Tensor  # 0 is greedy.
    top_k: Tensor
    top_p: Tensor
    cut_off: Tensor  # That of min-p, and at least LOWEST_EXPONENT.
    draw: Tensor


class SlotHistory(NamedTuple):
    """What stays on the device from step to step."""

    counts: Tensor  # [slot, token], in int32.
    biases: Tensor  # [slot, token]
    latest: Tensor  # Each slot's newest token, and one more entry that padding writes to.


@op
def adjust_logits(
    context: ForwardContext,
    source: Tensor,
    rows: SampleRows,
    history: SlotHistory | None,
    masks: Tensor | None,
) -> Tensor:
    """Gathers the rows, and applies penalties and biases, then masks. None skips either part.

    `masks` is [mask, byte], with a bit for each token that is allowed, the lowest first.
    """
    logits = source.index_select(0, rows.source_row.long())
    if history is not None:
        logits = _penalized(logits, rows, history).where(rows.is_penalized[:, None] > 0, logits)
    if masks is not None:
        packed = masks.index_select(0, rows.mask_row.clamp(min=0).long()).int()
        zero = torch.zeros_like(packed[0, :1])
        bits = packed[..., None] & torch.cat([zero + (1 << bit) for bit in range(8)])
        is_banned = (bits.flatten(1)[:, : logits.shape[1]] == 0) & (rows.mask_row[:, None] >= 0)
        # A logit that is not finite stays so, for `find_largest` to see.
        logits = (logits * 0 + MASKED_LOGIT).where(is_banned, logits)
    return logits


@op
def find_largest(
    context: ForwardContext, logits: Tensor, rows: SampleRows
) -> tuple[Tensor, Tensor]:
    """Each row's largest logit and its first token, or NO_TOKEN if a logit is not finite."""
    tokens = logits.argmax(-1).masked_fill(~logits.isfinite().all(-1), NO_TOKEN)
    return logits.amax(-1), tokens.float()


@op
def find_cut_off(
    context: ForwardContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    lowest: Tensor,
    is_top_p: bool,
) -> Tensor:
    """Raises the cut-off `lowest` for top-k, or for top-p of what it keeps, by bisection."""
    exponents = _exponents(logits, rows, largest)
    amounts = exponents.exp() if is_top_p else torch.zeros_like(exponents) + 1

    def measure(cut_off: Tensor) -> Tensor:
        return amounts.masked_fill(exponents < cut_off, 0).sum(-1, keepdim=True)

    target = rows.top_k[:, None]
    if is_top_p:
        target = rows.top_p[:, None] * measure(lowest[:, None])
        # Rounded sums stop growing before the smallest weights, which a top-p of 1 must keep.
        target = target.masked_fill(rows.top_p[:, None] >= 1, torch.inf)
    cut_off = torch.zeros_like(target) + LOWEST_EXPONENT
    for halving in range(1, HALVINGS + 1):
        higher = cut_off - LOWEST_EXPONENT / 2**halving
        cut_off = higher.where(measure(higher) >= target, cut_off)
    return cut_off[:, 0].maximum(lowest)


@op
def draw_tokens(
    context: ForwardContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    greedy: Tensor,
    cut_off: Tensor,
) -> Tensor:
    """Each row's draw picks along the tokens that are kept, in the order of their ids."""
    exponents = _exponents(logits, rows, largest)
    is_dropped = exponents < cut_off.maximum(rows.cut_off)[:, None]
    # A card's running sums can rise over a zero, so the dropped tokens are cleared again.
    mass = exponents.exp().masked_fill(is_dropped, 0).cumsum(-1).masked_fill(is_dropped, 0)
    total = mass.amax(-1, keepdim=True)
    drawn = ((mass > rows.draw[:, None] * total) | (mass == total)).int().argmax(-1)
    return greedy.where((rows.temperature == 0) | (greedy == NO_TOKEN), drawn.float())


@op
def accept_tokens(
    context: ForwardContext, drawn: Tensor, rows: SampleRows, history: SlotHistory, counts: bool
) -> Tensor:
    """Verifies drafts, and adds the tokens that stand to the history.

    Without `counts` no row has penalties, so the tokens need not be counted.
    Returns [row, 2]: the row's token, drawn or given, and whether it stands.
    """
    is_drawn = rows.given == NOT_GIVEN
    before = drawn.index_select(0, (rows.number - 1).clamp(min=0).long())
    misses = _guessing_rows(rows) & (before != rows.guess)
    stands = is_drawn & (misses.int().amax(-1) == 0)
    tokens = drawn.where(is_drawn, rows.given)
    known = tokens.clamp(min=0)
    if counts:
        places = (rows.slot.long(), known.long())
        history.counts.index_put_(places, stands.int() * GENERATED, accumulate=True)
    slots = rows.slot.masked_fill(~is_drawn | (rows.depth > 0), len(history.latest) - 1)
    history.latest.index_copy_(0, slots.long(), known.int())
    return torch.cat([tokens[:, None], stands.float()[:, None]], 1)


@op
def score_tokens(
    context: ForwardContext, logits: Tensor, rows: SampleRows, tokens: Tensor, count: int
) -> Tensor:
    """Scores tokens by the model's own logits, before any bias, penalty or filter.

    Returns [row, 1 + count, 2]: first the token's rank and logprob, and then each of the likeliest
    tokens with its logprob. Of equal logits, the lower id comes first.
    """
    left = logits.index_select(0, rows.logits_row.long())
    largest = left.amax(-1, keepdim=True)
    log_total = (left - largest).exp().sum(-1, keepdim=True).log()
    chosen = left.gather(1, tokens.clamp(min=0).long()[:, None])
    numbers, values = [(left > chosen).float().sum(-1, keepdim=True) + 1], [chosen]
    for _ in range(count):
        best = left.argmax(-1, keepdim=True)
        numbers.append(best.float())
        values.append(left.gather(1, best))
        left.scatter_(1, best, -torch.inf)
    logprobs = torch.cat(values, 1) - largest - log_total
    return torch.cat([torch.cat(numbers, 1)[..., None], logprobs[..., None]], -1)


def _penalized(logits: Tensor, rows: SampleRows, history: SlotHistory) -> Tensor:
    slots, guessed = rows.slot.long(), _guessing_rows(rows)
    guesses = rows.guess.long().expand(guessed.shape)
    entries = history.counts.index_select(0, slots)
    counts = (entries // GENERATED).float().scatter_add(1, guesses, guessed.float())
    repetition = rows.repetition[:, None]
    repeated = (logits / repetition).where(logits > 0, logits * repetition)
    logits = repeated.where((counts > 0) | ((entries & IN_PROMPT) != 0), logits)
    penalties = rows.frequency[:, None] * counts + rows.presence[:, None] * counts.clamp(max=1)
    logits = logits + (history.biases.index_select(0, slots) - penalties)
    is_banned = ((entries & IS_END) != 0) & (rows.bans_end[:, None] > 0)
    return logits.masked_fill(is_banned, BANNED_LOGIT)


def _guessing_rows(rows: SampleRows) -> Tensor:
    """[row, other row]: whether the row's logits depend on the other row's guess."""
    distance = rows.number[:, None] - rows.number
    return (distance >= 0) & (distance < rows.depth[:, None])


def _exponents(logits: Tensor, rows: SampleRows, largest: Tensor) -> Tensor:
    temperature = rows.temperature.masked_fill(rows.temperature == 0, 1)
    return (logits - largest[:, None]) / temperature[:, None]
