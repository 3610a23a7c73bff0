import pytest

from app.cli.api_client import Reply, api_root
from app.cli.bench.report import percentile, summarize


def test_percentiles_by_nearest_rank():
    values = list(range(100, 0, -1))
    assert [percentile(values, p) for p in (50, 90, 99)] == [50, 90, 99]
    assert percentile([7], 99) == 7


def test_throughput_counts_tokens_and_not_chunks():
    figures = summarize([Reply(0, [1, 2, 4], output_tokens=30), Reply(2, [5], output_tokens=10)])
    assert figures["output_tok_s"] == 8
    assert (figures["first_token_p50_ms"], figures["first_token_p99_ms"]) == (1000, 3000)
    assert (figures["inter_token_p50_ms"], figures["inter_token_p99_ms"]) == (1000, 2000)


@pytest.mark.parametrize("url", ["h:1", "http://h:1/", "h:1/v1/", "http://h:1/v1/chat/completions"])
def test_any_spelling_of_the_url(url):
    assert api_root(url) == "http://h:1/v1"
