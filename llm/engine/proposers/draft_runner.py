"""Runs a draft model along the served model's texts, with a cache of its own."""

import time
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from llm.cache.manager import CacheManager
from llm.engine.pacer import Pacer
from llm.engine.proposers.base import Draws
from llm.engine.sequence import Sequence
from llm.runner.capacity import DRAFT_STEP_TOKENS
from llm.runner.executor import Executor
from llm.step import (
    NO_TOKEN,
    Chunk,
    ChunkStates,
    Floats,
    SamplePlan,
    SampleRequest,
    StepPlan,
    StepResult,
)


class Guess(NamedTuple):
    token: int
    confidence: float  # Its probability under the draft model.


class Follower(Sequence):
    """The draft model's copy of a sequence. Only tokens that stand are committed to it."""

    def __init__(self, runner: Executor, leader: Sequence, draws: Draws) -> None:
        super().__init__(runner.slots, leader.slot, runner.traits.short_limit)
        self.leader = leader
        self.draws = draws
        self.guesses: list[Guess] = []
        self.is_attached = False

    @property
    def lag(self) -> int:
        """How many of the leader's tokens the draft model has yet to read."""
        return self.leader.length - self.computed


class DraftRunner:
    """Guesses are computed past a follower's end, and `settle` keeps those that were right.

    Models with one tokenizer may pad their embeddings differently. Both have `shared_tokens`.
    """

    def __init__(self, runner: Executor, served: Executor, shared_tokens: int) -> None:
        self.runner = runner
        self.cache = CacheManager(runner.traits.cache_layout, runner.capacity.pages, runner.slots)
        self._pacer = Pacer(runner.traits.attention_break_even)
        self._served_sampling = served.slots.sampling
        self._sampling = runner.slots.sampling
        self._last_shared_token = shared_tokens - 1

    def follow(self, follower: Follower) -> bool:
        """Copies the leader's new tokens. Returns whether the draft model can go on with them."""
        leader = follower.leader
        if leader.length >= self.runner.capacity.max_model_len:
            self.release(follower)
            return False
        if follower.is_attached:
            self._copy_new_tokens(follower)
            if follower.room_for_rope_factors < 0:
                self.release(follower)
        if not follower.is_attached:
            self._attach(follower)
        return follower.lag > 0

    def catch_up_seconds(self, follower: Follower) -> float:
        return self._pacer.seconds(follower.computed, follower.lag)

    def catch_up(self, follower: Follower) -> bool:
        """Reads one chunk, short enough that streams keep moving. Returns whether it had room."""
        # Until a chunk has shown what reading costs, it is the shortest that can be measured.
        allowance = self._pacer.allowance if self.catch_up_seconds(follower) else 0
        longest = self._pacer.longest_chunk(follower.computed, allowance)
        length = min(follower.lag - 1, longest, DRAFT_STEP_TOKENS)
        if not self.cache.reserve(follower, follower.computed + length):
            return False
        self._execute(
            self.cache.plan([follower.next_chunk(length, 0, is_prompt=True)]), SamplePlan()
        )
        self.cache.commit(follower, length)
        return True

    def guess(self, followers: list[Follower]) -> list[Follower]:
        """Adds a guess to each follower, in one pass. Returns those that got one."""
        chunks = {each: chunk for each in followers if (chunk := self._reserve_chunk(each))}
        if not chunks:
            return []
        plan = self.cache.plan(list(chunks.values()))
        states = list(map(_continued_states, plan.chunks, plan.states))
        for follower in chunks:
            # With the served model's draw, like distributions give like tokens.
            position = follower.length + len(follower.guesses)
            self._sampling["draw"][follower.slot] = follower.draws(position)
        requests = [SampleRequest(index, each.slot) for index, each in enumerate(chunks)]
        result = self._execute(plan._replace(states=states), SamplePlan(requests, reads=requests))
        guessed = []
        for follower, token, logits in zip(chunks, result.tokens, result.rows, strict=True):
            if not follower.guesses:
                self.cache.commit(follower, follower.lag)
            if token == NO_TOKEN or token > self._last_shared_token:
                continue
            temperature = float(self._sampling["temperature"][follower.slot]) or 1
            confidence = _probability(logits, token, temperature)
            follower.guesses.append(Guess(token, confidence))
            follower.write_draft([guess.token for guess in follower.guesses])
            guessed.append(follower)
        return guessed

    def settle(self, follower: Follower, accepted: int) -> None:
        """Keeps the state after the guesses that were right. The last guess was never read."""
        if (kept := min(accepted, len(follower.guesses) - 1)) > 0:
            follower.extend(np.array(follower.draft[:kept], np.int32))
            self.cache.commit(follower, kept)
        self.cache.discard_uncommitted(follower)
        follower.guesses = []

    def release(self, follower: Follower) -> None:
        if follower.is_attached:
            self.cache.release(follower)
        follower.is_attached = False

    def _attach(self, follower: Follower) -> None:
        leader = follower.leader
        prompt = np.minimum(leader.tokens[: leader.prompt_length], self._last_shared_token)
        max_tokens = self.runner.capacity.max_model_len - len(prompt) + 1
        follower.reset(prompt, max_tokens=max_tokens, scope=leader.scope)
        self._copy_new_tokens(follower)
        follower.choose_rope_factors()
        self.cache.attach(follower, *self.cache.longest_hit(follower))
        follower.is_attached = True
        self._sampling[follower.slot] = self._served_sampling[follower.slot]
        self.runner.slots.set_mask(follower.slot, None)

    def _copy_new_tokens(self, follower: Follower) -> None:
        new = follower.leader.tokens[follower.length :]
        follower.extend(np.minimum(new, self._last_shared_token))

    def _reserve_chunk(self, follower: Follower) -> Chunk | None:
        """The first pass reads the tokens that stand, and each later one the newest guess."""
        end = follower.length + len(follower.guesses)
        if not self.cache.reserve(follower, end, is_draft=bool(follower.guesses)):
            return None
        start = end - 1 if follower.guesses else follower.computed
        return replace(follower.next_chunk(end - start, 1, is_prompt=False), start=start)

    def _execute(self, plan: StepPlan, sampling: SamplePlan) -> StepResult:
        started = time.perf_counter()
        result = self.runner.step(plan, sampling)
        self._pacer.observe(plan.chunks, time.perf_counter() - started)
        return result


def _continued_states(chunk: Chunk, states: ChunkStates) -> ChunkStates:
    """A chunk that follows a guess starts from that guess's state, which is not committed."""
    targets = {at: pages for at, pages in states.targets.items() if at > chunk.start}
    return ChunkStates(states.targets.get(chunk.start, states.source), targets)


def _probability(logits: Floats, token: int, temperature: float) -> float:
    with np.errstate(over="ignore"):  # A tiny temperature sends the losers to minus infinity.
        weights = np.exp((logits - logits.max()) / np.float32(temperature))
    return float(weights[token] / weights.sum())
