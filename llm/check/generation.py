"""Whether the engine's tokens are those that the logits call for, with all it does in between."""

import numpy as np

from llm.check.stepper import Stepper
from llm.engine.context import ExecutionContext
from llm.engine.core import EngineCore
from llm.frontend.job import Job, LogitBias
from llm.frontend.text.vocabulary import Vocabulary
from llm.runner.executor import Executor
from llm.step import Floats, Tokens

_PROMPT_TOKENS = 20
_REPLY_TOKENS = 16
_TOP_K = 5
_BIAS = 100.0


def token_shortfall(runner: Executor, vocabulary: Vocabulary, texts: Tokens) -> float:
    """How far a reply's tokens score below those allowed, as a share of the logits' spread.

    The worst mean of four requests in one batch: greedy, sampled, biased and masked.
    """
    prompts = [text[: _PROMPT_TOKENS + row] for row, text in enumerate(texts[:4])]
    favoured = np.arange(0, vocabulary.size, 7)
    jobs = [
        Job(prompt=prompts[0], max_tokens=_REPLY_TOKENS),
        Job(prompt=prompts[1], max_tokens=_REPLY_TOKENS, temperature=2, top_k=_TOP_K, top_p=0.99),
        Job(
            prompt=prompts[2],
            max_tokens=_REPLY_TOKENS,
            logit_bias=LogitBias(dict.fromkeys(favoured.tolist(), _BIAS)),
        ),
        Job(prompt=prompts[3], max_tokens=_REPLY_TOKENS),
    ]
    shortfalls = []
    replies, stepper = _generate(runner, vocabulary, jobs), Stepper(runner)
    for row, text in enumerate(replies):
        reply = text[len(prompts[row]) :]
        if len(reply) < _REPLY_TOKENS:
            return float("inf")
        logits = stepper.logits(text[:-1])[-_REPLY_TOKENS:]
        spread = logits.std(axis=-1)
        if row >= 2:
            logits[:, favoured if row == 2 else slice(0, None, 2)] += _BIAS
        shortfalls.append((_below(logits, reply, _TOP_K if row == 1 else 1) / spread).mean())
    return float(max(shortfalls))


def _generate(runner: Executor, vocabulary: Vocabulary, jobs: list[Job]) -> list[Tokens]:
    """The last request may draw only even tokens."""
    core = EngineCore(runner, token_budget=runner.capacity.max_model_len)
    contexts = [ExecutionContext(runner, slot, vocabulary, None) for slot in range(len(jobs))]
    for context, job in zip(contexts, jobs, strict=True):
        core.begin(context, job, lambda events: None)
    runner.slots.set_mask(len(jobs) - 1, b"\x55" * runner.slots.masks.shape[1])
    while core.step():
        pass
    return [np.concatenate(context.sequence.prompt_and_reply()) for context in contexts]


def _below(logits: Floats, tokens: Tokens, rank: int) -> Floats:
    lowest_allowed = np.partition(logits, -rank)[:, -rank]
    below: Floats = np.maximum(0, lowest_allowed - logits[np.arange(len(tokens)), tokens])
    return below
