"""Scores from a replica, whose pairs and results cross between processes."""

import pytest

from tests.support.pooling import RERANKER
from tests.support.server import Server

pytestmark = pytest.mark.replicas


def test_a_replica_reranks_as_a_local_model_does():
    body, results = {"query": "What barks?", "documents": ["Cats purr.", "Dogs bark."]}, []
    for flags in ([], ["--replicas", 1]):
        with Server(RERANKER, *flags, is_fresh=bool(flags)) as server:
            results.append(server.request("/v1/rerank", body).json["results"])
            error = server.request("/v1/embeddings", {"input": "a"}).error(400)
            assert error["code"] == "wrong_task"
    assert results[0] == results[1]
    assert results[0][0]["index"] == 1
