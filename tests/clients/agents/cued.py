"""A logits processor that stands in for a model large enough to drive an agent."""

import json
import os
from functools import lru_cache

REPLIES_VARIABLE = "TEST_CUED_REPLIES"
END = "<|end_of_text|>"


def cued(tokenizer):
    """Says the last reply whose cue is in the prompt. A grammar can still overrule it.

    A cue that only a tool's result holds therefore shows that the result has reached the model.
    """
    replies = json.loads(os.environ[REPLIES_VARIABLE])

    @lru_cache(4)
    def wanted(prompt):
        text = tokenizer.decode(list(prompt))
        said = [reply for cue, reply in replies.items() if cue in text] or ["No cue."]
        return tokenizer.encode(said[-1] + END, add_special_tokens=False).ids

    def process(prompt, generated, logits):
        tokens = wanted(tuple(prompt.tolist()))
        logits[tokens[min(len(generated), len(tokens) - 1)]] += 1000

    return process


cued.reusable = True
