"""A small model whose answers survive rounding, and requests that reach every kind of pass."""

from functools import cache

from tests.support.engine import Harness, job
from tests.support.models import SMALL_VOCAB


def prompt(length, seed=0):
    return [(seed * 131 + at * at * 7 + at) % (SMALL_VOCAB - 10) + 3 for at in range(length)]


def steered(tokens, count=4, **changes):
    """Its choices are far apart, so that bfloat16 assignments the same ones."""
    bias = {token: 400.0 - 30 * token for token in range(10, 14)}
    return job(tokens, count, logit_bias=bias, frequency_penalty=200.0, **changes)


def mixed_load():
    return [steered(prompt(70)), steered(prompt(3, 1)), steered([*prompt(70)[:64], 5, 6, 7])]


@cache
def reference(folder):
    with Harness(folder, backend="torch", dtype="float32") as harness:
        return harness.run(*mixed_load())


def rounding_error(folder):
    """The worst that bfloat16 does to the `torch` back end, as a share of the logits' spread."""
    with Harness(folder, backend="torch", dtype="bfloat16") as harness:
        results = harness.run(*mixed_load())
    errors = []
    for result, expected in zip(results, reference(folder), strict=True):
        for rounded, exact in zip(result.logits, expected.logits, strict=True):
            unsteered = abs(exact) < 30
            errors.append((rounded - exact)[unsteered].std() / exact[unsteered].std())
    return max(errors)
