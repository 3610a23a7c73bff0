"""A query that goes with many documents is as much work as all its copies."""

import pytest

from app.wire.pooling.body import MAX_REPEATED_CHARACTERS
from app.wire.pooling.rerank import RerankBody
from app.wire.pooling.score import ScoreBody
from llm.errors import RequestError


@pytest.mark.parametrize(("kind", "field"), [(RerankBody, "query"), (ScoreBody, "queries")])
def test_each_copy_of_a_query_counts(kind, field):
    query = "q" * (MAX_REPEATED_CHARACTERS // 1024)
    request = kind(**{field: query}, documents=["d"] * 1025).to_request()
    assert request.nbytes == 1025 * (len(query) + 1)
    with pytest.raises(RequestError, match="repeats may total") as refusal:
        kind(**{field: query}, documents=["d"] * 1026).to_request()
    assert refusal.value.param == field
