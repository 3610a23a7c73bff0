"""Real embedders and a reranker: under LangChain, and against sentence-transformers."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.clients.installs import HERE, ROOT
from tests.support.models import folder_of
from tests.support.pooling import MINILM, MODERNBERT, MPNET, RERANKER, XLM_ROBERTA, cosines
from tests.support.server import Server

pytestmark = pytest.mark.clients

EMBEDDERS = [MINILM, MPNET, XLM_ROBERTA, MODERNBERT]
QUERY = "How do I leave a loop early?"
# The last is beyond the context of all but ModernBERT, and far beyond that one's windows.
TEXTS = ["Hi", "  Überall blüht der Flieder.\r\n猫 🐈 ", topics["break"], topics["types"][:5000]]


@pytest.fixture(scope="module")
def script(run, python_bin):
    def script(name, *arguments):
        printed = run(python_bin / "python", HERE / "scripts" / name, *arguments)
        return json.loads(printed.splitlines()[-1])

    return script


@pytest.fixture(scope="module")
def three_models():
    with Server(None, "--config", ROOT / "configs/retrieval.toml") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def expected(script, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "asked.json"
    asked = {"texts": TEXTS, "query": QUERY, "reranker": str(folder_of(RERANKER))}
    path.write_text(json.dumps(asked | {"embedders": {m: str(folder_of(m)) for m in EMBEDDERS}}))
    return script("with_sentence_transformers.py", path)


def test_a_chain_embeds_reranks_and_answers_on_one_server(script, three_models):
    question = "What is the name of the lighthouse keeper's dog?"
    state = script("with_retrieval.py", f"{three_models.url}/v1", question)
    assert ["ighthouse" in passage for passage in state["found"]] == [True] * 3
    assert "Biscuit" in state["passage"]
    assert "Biscuit" in state["answer"]


@pytest.mark.parametrize("model", EMBEDDERS)
def test_embeddings_are_those_of_sentence_transformers(model, expected):
    with Server(model) as server:
        cut = {"truncate_prompt_tokens": -1}
        reply = server.client.embeddings.create(model=model, input=TEXTS, extra_body=cut)
    found = [item.embedding for item in reply.data]
    assert cosines(found, expected[model]).min() > 0.999
    lengths = (np.linalg.norm(each, axis=1) for each in (found, expected[model]))
    np.testing.assert_allclose(*lengths, rtol=0.01)


def test_scores_are_those_of_sentence_transformers(three_models, expected):
    body = {"model": "rerank", "text_1": QUERY, "text_2": TEXTS, "truncate_prompt_tokens": -1}
    found = [item["score"] for item in three_models.request("/v1/score", body).json["data"]]
    np.testing.assert_allclose(found, expected["scores"], atol=0.05)
