"""Turns replies into figures, and figures into a table."""

import math
from itertools import pairwise

from app.cli.api_client import Reply

Figures = dict[str, float]

_PERCENTILES = (50, 90, 99)
_LATENCIES = {"first_token": "first token, ms", "inter_token": "between tokens, ms"}


def percentile(values: list[float], percent: int) -> float:
    """By nearest rank, so always a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def summarize(replies: list[Reply]) -> Figures:
    answered = [reply for reply in replies if reply.arrivals]
    seconds = max(r.arrivals[-1] for r in answered) - min(r.sent for r in answered)
    tokens = sum(reply.output_tokens for reply in answered)
    figures = {"output_tokens": tokens, "output_tok_s": tokens / seconds}
    first = [reply.first_token_s for reply in answered]
    gaps = [after - before for reply in answered for before, after in pairwise(reply.arrivals)]
    for name, values in zip(_LATENCIES, (first, gaps), strict=True):
        if values:
            figures |= {f"{name}_p{p}_ms": 1000 * percentile(values, p) for p in _PERCENTILES}
    return figures


def table(results: dict[str, Figures]) -> str:
    ranks = "".join(f"{f'p{p}':>9}" for p in _PERCENTILES)
    lines = [
        f"{'':8}{'output':>9}" + "".join(f"{title:>27}" for title in _LATENCIES.values()),
        f"{'':8}{'tokens/s':>9}{ranks * len(_LATENCIES)}",
    ]
    columns = ["output_tok_s", *(f"{name}_p{p}_ms" for name in _LATENCIES for p in _PERCENTILES)]
    for name, figures in results.items():
        cells = (f"{figures[key]:9.1f}" if key in figures else f"{'-':>9}" for key in columns)
        own = (f"  {k}={v:g}" for k, v in figures.items() if k not in (*columns, "output_tokens"))
        lines.append(f"{name:8}{''.join(cells)}{''.join(own)}")
    return "\n".join(lines)
