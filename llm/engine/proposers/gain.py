"""Weighs the time that a draft model saves against the time that it takes. Numbers only."""

from collections import deque
from dataclasses import dataclass
from statistics import median

from llm.engine.pacer import moved_towards

# A model that gains nothing may take this share of the time, to show whether that has changed.
TRIAL_SHARE = 0.02
# Drafting rests once it has lost this many steps.
_TOLERATED_LOSS = 4
# Earlier gains offset a loss of up to this many steps, so that a hard passage causes no rest.
_REMEMBERED_GAIN = 12
# A step without drafts shows what a drafted row costs. Such steps thin out to one in this many.
_LONGEST_INTERVAL = 24
# Until they are measured: the share of a token's time that drafts save, and a drafted row's cost.
_HOPED_SAVING = 0.25
_HOPED_ROW_COST = 0.05
# After a rest, less is staked on catching up until drafts have shown a gain again.
_HOPED_SAVING_AFTER_REST = 0.1
_REMEMBERED_TOKENS = 64
_CONFIDENCE_BINS = 5


@dataclass(slots=True, kw_only=True)
class DraftWork:
    """What the draft model did for one step of the served model."""

    catch_up_seconds: float = 0
    drafting_seconds: float = 0
    passes: int = 0  # Through the draft model, not counting those that caught up.
    sequences: int = 0  # Those that it drafted for.
    rows: int = 0  # Its tokens that the served model verified.
    accepted: int = 0


class DraftGain:
    """The account for one batch size. Its unit is the time of a step without drafts.

    Costs are shares of the step that they served, so they hold as load and context change.
    """

    def __init__(self, batch_size: int) -> None:
        self._token_cost = 1 / batch_size
        self._hope = _HOPED_SAVING * self._token_cost
        self._saving = self._hope  # For each token of a drafted sequence.
        self._pass_cost = 0.0
        self._row_costs = deque([_HOPED_ROW_COST], maxlen=15)
        self._row_cost = _HOPED_ROW_COST
        self._step_seconds = 0.0
        self._previous_plain_seconds = 0.0  # Zero if the previous step had drafts.
        self._steps_to_comparison = 0
        self._interval = 1
        self._loss = 0.0
        self._debt = 0.0  # The loss, and all catching up that drafts have not yet repaid.
        self._is_resting = False

    @property
    def may_draft(self) -> bool:
        return self._steps_to_comparison > 0 and not self._is_resting

    def may_catch_up(self, seconds: float, tokens_ahead: float) -> bool:
        """Whether to read more of a text that takes this long, to draft that many tokens.

        Without debt it always may. A long prompt that many requests share is thus read in the end.
        """
        return not self._debt or seconds < self._saving * tokens_ahead * self._step_seconds

    def is_worth_a_pass(self, chance: float, sharers: int) -> bool:
        """Whether to draft one more token, which has this chance of being accepted."""
        worth = chance * (self._token_cost - max(0, self._saving))
        return worth > self._row_cost + self._pass_cost / sharers

    def observe(self, work: DraftWork, seconds: float, drafted_rows: int) -> None:
        """Books a step that took `seconds` to verify `drafted_rows`, whoever proposed them."""
        if not drafted_rows:
            self._steps_to_comparison = self._interval
        elif self._previous_plain_seconds:
            self._measure_rows((seconds / self._previous_plain_seconds - 1) / drafted_rows)
        self._previous_plain_seconds = 0 if drafted_rows else seconds
        plain_seconds = seconds / (1 + self._row_cost * drafted_rows)
        self._step_seconds = moved_towards(self._step_seconds, plain_seconds)

        saved = self._book_drafts(work) if work.passes else 0
        spent = work.catch_up_seconds / self._step_seconds
        self._debt = max(0, self._debt + spent - saved - TRIAL_SHARE)
        if not (self._debt or work.passes):
            if self._is_resting:
                self._is_resting, self._loss, self._interval = False, 0, 1
                self._hope = self._saving = _HOPED_SAVING_AFTER_REST * self._token_cost
            self._saving = max(self._saving, self._hope)

    def _measure_rows(self, row_cost: float) -> None:
        """A step that was held up says little, so samples are capped and the median counts."""
        self._row_costs.append(min(row_cost, 1))
        self._row_cost = max(0, median(self._row_costs))
        self._interval = min(2 * self._interval, _LONGEST_INTERVAL)

    def _book_drafts(self, work: DraftWork) -> float:
        """Returns the time that the drafts saved, which may be negative."""
        # A pass is booked at its usual cost, since one that was held up is not the model's fault.
        pass_cost = work.drafting_seconds / work.passes / self._step_seconds
        self._pass_cost = moved_towards(self._pass_cost, pass_cost)
        drafting = work.passes * self._pass_cost
        saved = work.accepted * self._token_cost - work.rows * self._row_cost - drafting
        tokens = work.sequences + work.accepted
        self._saving += (saved - self._saving * tokens) / _REMEMBERED_TOKENS
        self._steps_to_comparison -= 1
        self._loss = max(-_REMEMBERED_GAIN, self._loss - saved)
        self._is_resting = self._loss > _TOLERATED_LOSS
        return saved


class HitRates:
    """How often a drafted token is right, by the probability that the draft model gave it.

    A small model is right about as often as it believes, and a copy of the served one far more.
    """

    def __init__(self) -> None:
        self._by_bin = [(index + 1) / (_CONFIDENCE_BINS + 1) for index in range(_CONFIDENCE_BINS)]
        self.overall = 0.7

    def chance(self, confidence: float) -> float:
        return self._by_bin[_bin(confidence)]

    def observe(self, confidence: float, is_right: bool) -> None:
        hit, index = 1 if is_right else 0, _bin(confidence)
        self.overall += (hit - self.overall) / _REMEMBERED_TOKENS
        self._by_bin[index] += (hit - self._by_bin[index]) * _CONFIDENCE_BINS / _REMEMBERED_TOKENS


def _bin(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
