"""Drafts with a second, faster model, for as long as that saves time."""

import logging
import math
import time

from llm.engine.pacer import moved_towards
from llm.engine.proposers.base import Draws, StepOutcome
from llm.engine.proposers.draft_runner import DraftRunner, Follower
from llm.engine.proposers.gain import DraftGain, DraftWork, HitRates
from llm.engine.sequence import Sequence
from llm.step import DRAFTING_STEP_TOKENS

log = logging.getLogger(__name__)

# A follower reads up to this many tokens in the pass that makes its first guess.
_SMALL_LAG = DRAFTING_STEP_TOKENS + 1
_FIRST_TYPICAL_REPLY = 256


class DraftModelProposer:
    """The draft model reads a prompt only once its reply has begun, so no first token waits."""

    def __init__(self, model: DraftRunner) -> None:
        self.model = model
        self._followers: dict[int, Follower] = {}
        self._gains = {size: DraftGain(size) for size in range(1, DRAFTING_STEP_TOKENS)}
        self._hit_rates = HitRates()
        self._typical_reply: float = _FIRST_TYPICAL_REPLY
        # For the step that is under way:
        self._work = DraftWork()
        self._drafting: list[Follower] = []

    def begin(self, sequence: Sequence, draws: Draws) -> None:
        self._followers[sequence.slot] = Follower(self.model.runner, sequence, draws)

    def propose(self, sequences: list[Sequence], room: int) -> None:
        self._work, self._drafting = DraftWork(), []
        if not ((gain := self._gains.get(len(sequences))) and gain.may_draft):
            return
        wanting = [each.slot for each in sequences if not each.draft and each.longest_draft > 0]
        followers = [self._followers[slot] for slot in wanting if slot in self._followers]
        try:
            followers = [each for each in followers[:room] if self.model.follow(each)]
            self._catch_up([each for each in followers if each.lag > _SMALL_LAG], gain)
            self._draft([each for each in followers if each.lag <= _SMALL_LAG], room, gain)
        except Exception:
            log.exception("The draft model failed, so these requests go on without it")
            for follower in followers:
                self.model.release(self._followers.pop(follower.slot))
            self._drafting = []

    def observe(self, outcome: StepOutcome) -> None:
        work, drafting = self._work, self._drafting
        self._work, self._drafting = DraftWork(), []
        gain = self._gains.get(len(outcome.chunks))
        if not gain or any(chunk.is_prompt for chunk in outcome.chunks):
            return
        verified = {chunk.slot: chunk.length - 1 for chunk in outcome.chunks}
        for follower in drafting:
            rows, accepted = verified[follower.slot], outcome.accepted.get(follower.slot, 0)
            if follower.guesses:
                work.rows += rows
            work.accepted += min(accepted, len(follower.guesses))
            for index, guess in enumerate(follower.guesses[: min(rows, accepted + 1)]):
                self._hit_rates.observe(guess.confidence, is_right=index < accepted)
            if follower.is_attached:
                self.model.settle(follower, accepted)
        gain.observe(work, outcome.seconds, sum(verified.values()))

    def end(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence.slot, None):
            self.model.release(follower)
        if sequence.generated:
            self._typical_reply = moved_towards(self._typical_reply, sequence.generated)

    def _catch_up(self, lagging: list[Follower], gain: DraftGain) -> None:
        """Reads one chunk for the follower that is nearest to drafting, of those worth it."""
        for follower in sorted(lagging, key=lambda each: each.lag):
            leader = follower.leader
            # A reply that has outgrown the typical one is expected to go on for as long again.
            expected = max(self._typical_reply - leader.generated, leader.generated)
            ahead = min(expected, leader.longest_draft)
            started = time.perf_counter()
            is_worth_it = gain.may_catch_up(self.model.catch_up_seconds(follower), ahead)
            if is_worth_it and self.model.catch_up(follower):
                self._work.catch_up_seconds = time.perf_counter() - started
                return

    def _draft(self, followers: list[Follower], room: int, gain: DraftGain) -> None:
        self._drafting, self._work.sequences = followers, len(followers)
        started, going_on = time.perf_counter(), followers
        while going_on:
            guessed = self.model.guess(going_on)
            self._work.passes += 1
            room -= len(guessed)
            going_on = [each for each in guessed if self._goes_on(each, len(guessed), gain)][:room]
        self._work.drafting_seconds = time.perf_counter() - started
        for follower in followers:
            follower.leader.write_draft([guess.token for guess in follower.guesses])

    def _goes_on(self, follower: Follower, sharers: int, gain: DraftGain) -> bool:
        """Another guess counts only if all before it are right, so a doubtful one ends a draft."""
        if len(follower.guesses) >= min(follower.leader.longest_draft, follower.longest_draft):
            return False
        rates = self._hit_rates
        all_right = math.prod(rates.chance(guess.confidence) for guess in follower.guesses)
        return gain.is_worth_a_pass(all_right * rates.overall, sharers)
