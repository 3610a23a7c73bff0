"""Drives a real engine with token ids, and keeps the logits behind every token."""

import queue
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from unittest import mock

import numpy as np
from msgspec.structs import astuple

from llm import loading
from llm.backends.find_device import find_device
from llm.cache.manager import CacheManager
from llm.frontend.events import ends_choice
from llm.frontend.job import Job, LogitBias
from llm.settings import EngineSettings
from llm.weights import safetensors_source
from tests.support.kernels import using_build
from tests.support.models import SMALL_VOCAB

DEADLINE = 300

# A whole tokenizer takes longer than all the rest of a small model's load.
_load_tokenizer = cache(safetensors_source.load_tokenizer)


def job(prompt, max_tokens=8, **changes):
    if isinstance(bias := changes.get("logit_bias"), dict):
        changes["logit_bias"] = LogitBias(bias)
    return Job(prompt=np.array(prompt, np.int32), max_tokens=max_tokens, **changes)


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(100, SMALL_VOCAB - 10, length).tolist()


@dataclass
class Result:
    events: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    tokens: list = field(default_factory=list)

    @property
    def usage(self):
        return self.events[-1].usage

    def same_as(self, other):
        return self.tokens == other.tokens and np.array_equal(self.logits, other.logits)


class Harness:
    def __init__(
        self, folder, build=None, quantization="none", kv_cache_dtype="auto", slots=8, **settings
    ):
        settings |= {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
        settings = EngineSettings(model=str(folder), **{"device": "cpu"} | settings)
        cached = mock.patch.object(safetensors_source, "load_tokenizer", _load_tokenizer)
        with using_build(build), cached:
            self.model = loading.load_model(settings, find_device(settings), slots)
        self.engine = self.model.engine
        self.backend = self.engine.core.runner.backend
        self.contexts = [self.model.build_context(slot) for slot in range(slots)]
        self._results = defaultdict(Result)
        self._unaccepted_logits = {}  # By slot, the rows that were last sampled.
        self._sample, self.backend.sample = self.backend.sample, self._keep_logits
        for context in self.contexts:
            context.accept = partial(self._record, context.slot, context.accept)

    def __enter__(self):
        self.engine.start(lambda deliver, is_urgent: deliver())
        return self

    def __exit__(self, *_):
        self.engine.stop()

    def run(self, *jobs, joins_in_first_step=False):
        """Each job joins when the one before has its first token, so steps mix both phases.

        With `joins_in_first_step`, all others come while the first job's first step runs.
        """
        self._results.clear()
        done = queue.SimpleQueue()

        def submit(slot):
            def observe(events):
                result = self._results[slot]
                if not (result.events or joins_in_first_step) and slot + 1 < len(jobs):
                    submit(slot + 1)
                result.events += events
                if ends_choice(events):
                    done.put(slot)

            self.engine.submit(self.contexts[slot], jobs[slot], observe)

        def execute(plan):
            if joins_in_first_step and not self.step_chunks:
                for slot in range(1, len(jobs)):
                    submit(slot)
            self.step_chunks.append(plan.chunks)
            return unobserved(plan)

        self.step_chunks, runner = [], self.engine.core.runner
        unobserved = runner.execute
        with mock.patch.object(runner, "execute", execute):
            submit(0)
            for _ in jobs:
                done.get(timeout=DEADLINE)
        return [self._results[slot] for slot in range(len(jobs))]

    def steps(self, phase):
        return self.engine.stats().steps[phase]

    def _keep_logits(self, logits, plan):
        for index, slot in map(astuple, plan.samples):
            count = 1 + len(plan.drafts[slot].tokens) if slot in plan.drafts else 1
            rows = [self.backend.view(logits, index + each).copy() for each in range(count)]
            self._unaccepted_logits[slot] = rows
        return self._sample(logits, plan)

    def _record(self, slot, accept, token, scores):
        self._results[slot].tokens.append(token)
        self._results[slot].logits.append(self._unaccepted_logits[slot].pop(0))
        return accept(token, scores)


def prompt_cache_key(model, folder):
    with mock.patch.object(CacheManager, "add_disk") as add_disk:
        Harness(model, slots=1, threads=1, enforce_eager=True, prompt_cache_dir=str(folder))
    return add_disk.call_args.args[0].fingerprint


def assert_close(results, references, tolerance):
    """Equal tokens, and logits within `tolerance` of their spread."""
    for result, reference in zip(results, references, strict=True):
        assert result.tokens == reference.tokens
        for found, expected in zip(result.logits, reference.logits, strict=True):
            unsteered = abs(expected) < 30
            assert (found - expected)[unsteered].std() <= tolerance * expected[unsteered].std()
