"""Pickles a step's lists of named tuples by column, which is several times as fast."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

from llm.step import SamplePlan, Scores, StepPlan, StepResult


def packed_plans(
    plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
) -> tuple[StepPlan | None, SamplePlan | None, StepPlan | None]:
    """They are fit only for pickling, and come out of that as they were."""
    plan, ahead = (x and x._replace(chunks=_as_columns(x.chunks)) for x in (plan, ahead))
    return plan, sampling and sampling._replace(samples=_as_columns(sampling.samples)), ahead


def packed_result(result: StepResult) -> StepResult:
    if not (logprobs := result.logprobs):
        return result
    counts = dict(zip(logprobs, map(len, logprobs.values()), strict=True))
    scores = _as_columns(list(chain.from_iterable(logprobs.values())))
    rebuilt: Any = _Rebuilt(_by_slot, counts, scores)
    return result._replace(logprobs=rebuilt)


class _Rebuilt:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _as_columns(records: Sequence[tuple[Any, ...]]) -> Any:
    if not records:
        return records
    return _Rebuilt(_from_columns, type(records[0]), list(zip(*records, strict=True)))


def _from_columns(kind: Any, columns: list[tuple[Any, ...]]) -> list[Any]:
    return list(map(kind._make, zip(*columns, strict=True)))


def _by_slot(counts: dict[int, int], scores: list[Scores]) -> dict[int, list[Scores]]:
    rest = iter(scores)
    return {slot: list(islice(rest, count)) for slot, count in counts.items()}
