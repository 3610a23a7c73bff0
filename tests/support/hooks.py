"""Logits processors for servers under test."""

import os
import re
import time
from pathlib import Path

END = 2
GATE_VARIABLE = "TEST_GATE_FILE"


def script(tokens):
    """A message that makes a server with the `scripted` hook want to say these tokens."""
    return "SAY" + "".join(f" {token}" for token in tokens) + "."


def scripted(tokenizer):
    """Stands in for a trained model. A grammar can still overrule it."""

    def process(prompt, generated, logits):
        text = tokenizer.decode(prompt.tolist())
        if "RAISE" in text and len(generated) == 2:
            raise SystemExit("told to")
        if found := re.search(r"SAY([ \d]*)\.", text):
            wanted = [*map(int, found[1].split()), END]
            logits[wanted[min(len(generated), len(wanted) - 1)]] += 1000

    return process


scripted.reusable = True


def counting(tokenizer):
    """Says 0, 1, 2 and so on for as long as the processor lives."""
    digits = (tokenizer.token_to_id(digit) for digit in "0123456789")

    def process(prompt, generated, logits):
        forced = logits * 0
        forced[next(digits)] = 1000
        return forced

    return process


def faulty(tokenizer):
    """Does what a word in the prompt says. GATE goes on, slowly, until a file exists.

    CRAWL takes longer for each token: 900 of them take over half an hour.
    """
    from llm.engine.scheduler import Scheduler

    def process(prompt, generated, logits):
        text = tokenizer.decode(prompt.tolist())
        if "DIE" in text:
            Scheduler.schedule = None
        time.sleep(9999 if "HANG" in text else 0.05 * ("SLOW" in text or "GATE" in text))
        if "CRAWL" in text:
            time.sleep(0.005 * len(generated))
        if "GATE" in text:
            logits[END] = 1000 if Path(os.environ[GATE_VARIABLE]).exists() else -1000

    return process


faulty.reusable = True


def short_of_memory(tokenizer):
    """Leaves the logits alone, but makes the large graphs' captures fail."""
    from llm.backends.cpu.backend import CpuBackend

    def capture_if_small(self, bucket):
        if bucket.tokens > 32:
            raise MemoryError("out of memory")
        return capture(self, bucket)

    capture, CpuBackend.capture = CpuBackend.capture, capture_if_small
    return lambda prompt, generated, logits: None
