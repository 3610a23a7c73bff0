"""Embeddings, reranking and scores, from real models beside one that generates."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from app.cli.api_client import api_root, connect, first_model
from benchmarks.endurance.body_cases import pooling_cases
from tests.support.batch import Batch
from tests.support.models import folder_of
from tests.support.pooling import (
    MINILM,
    RERANKER,
    by_transformers,
    cosines,
    make_pooling_model,
    write_json,
)
from tests.support.server import Server, wait_until

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "Überall blüht der Flieder. 猫 🐈\r\n" * 12,
]
LONG = "Cats sleep for most of the day. " * 100


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("retrieval") / "hotslot.toml"
    models = {"embed": MINILM, "rerank": RERANKER, "chat": tiny}
    path.write_text("".join(f'[models.{name}]\nmodel = "{x}"\n' for name, x in models.items()))
    with Server(None, "--config", path, "--max-num-seqs", 8) as server:
        yield server
        assert "Traceback" not in server.log


def post(server, route, **fields):
    model = "embed" if route == "embeddings" else "rerank"
    return server.request(f"/v1/{route}", {"model": model} | fields)


def embed(server, given, **fields):
    data = post(server, "embeddings", input=given, **fields).json["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return [item["embedding"] for item in data]


def score(server, **fields):
    return [item["score"] for item in post(server, "score", **fields).json["data"]]


def tokens_of(server, text):
    return server.request("/tokenize", {"model": "embed", "prompt": text}).json["tokens"]


def test_embeddings_are_the_normalized_means_of_transformers_rows(server):
    folder = folder_of(MINILM)
    model, inputs = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)(TEXTS)
    reply = server.client.embeddings.create(model="embed", input=TEXTS)  # It asks for base64.
    found = [item.embedding for item in reply.data]
    expected = [by_transformers(model, "mean", tokens) for tokens in inputs.input_ids]
    assert cosines(found, expected).min() > 0.999
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, inputs.input_ids))
    assert found == embed(server, TEXTS) == embed(server, inputs.input_ids)
    assert found[:1] == embed(server, TEXTS[0]) == embed(server, inputs.input_ids[0])


def test_fewer_dimensions_are_the_first_ones_normalized_again(server):
    [whole], [cut] = embed(server, QUERY), embed(server, QUERY, dimensions=32)
    np.testing.assert_allclose(cut, whole[:32] / np.linalg.norm(whole[:32]), atol=1e-6)
    [raw] = embed(server, QUERY, use_activation=False)
    assert cosines(raw, whole) > 0.999999
    assert np.linalg.norm(raw) > 2


def test_a_long_input_is_cut_only_on_request(server):
    error = post(server, "embeddings", input=[QUERY, LONG]).error(400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "256 tokens, and the input at index 1" in error["message"]
    *tokens, end = tokens_of(server, LONG)
    for asked, kept in [(-1, 256), (10, 10)]:
        expected = embed(server, [*tokens[: kept - 1], end])
        assert embed(server, LONG, truncate_prompt_tokens=asked) == expected
    assert post(server, "rerank", query=QUERY, documents=[LONG]).error(400)["param"] == "documents"
    reply = post(server, "rerank", query=QUERY, texts=[LONG], truncate=True)
    assert reply.json["usage"]["total_tokens"] == 512


def test_scores_are_transformers_logits(server):
    folder = folder_of(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = AutoTokenizer.from_pretrained(folder)([QUERY] * len(TEXTS), TEXTS)
    expected = [
        by_transformers(model, None, tokens, types.count(0)).item()
        for tokens, types in zip(pairs.input_ids, pairs.token_type_ids, strict=True)
    ]
    found = score(server, text_1=QUERY, text_2=TEXTS)
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert found == score(server, queries=[QUERY] * len(TEXTS), documents=TEXTS)
    assert found == score(server, queries=[QUERY], items=TEXTS)
    assert found[:1] == score(server, data_1=QUERY, data_2=TEXTS[0])
    squashed = score(server, text_1=QUERY, text_2=TEXTS, use_activation=True)
    np.testing.assert_allclose(squashed, 1 / (1 + np.exp(-np.array(found))), rtol=1e-6)


def test_other_servers_names_for_cutting_and_squashing_are_honoured(server):
    def tokens(**fields):
        reply = post(server, "rerank", query="a", documents=[LONG], **fields)
        return reply.json["usage"]["total_tokens"]

    assert (tokens(max_tokens_per_doc=10), tokens(max_tokens_per_doc=4096)) == (14, 512)
    assert tokens(truncation=True) == 512
    assert embed(server, QUERY, normalized=False) == embed(server, QUERY, use_activation=False)
    pair = {"text_1": QUERY, "text_2": TEXTS}
    for is_raw in (False, True):
        expected = score(server, use_activation=not is_raw, **pair)
        assert score(server, raw_scores=is_raw, **pair) == expected


def test_reranking_sorts_the_scores(server):
    scores = score(server, text_1=QUERY, text_2=TEXTS)
    ranked = [
        {"index": int(at), "relevance_score": scores[at], "document": {"text": TEXTS[at]}}
        for at in np.argsort(scores)[::-1]
    ]
    assert ranked[0]["index"] == 1
    for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/v3/rerank"):
        body = {"model": "rerank", "query": QUERY, "documents": TEXTS}
        assert server.request(path, body).json["results"] == ranked
    documents = [{"text": text} for text in TEXTS]
    best = post(server, "rerank", query=QUERY, documents=documents, top_n=1, return_documents=False)
    assert best.json["results"] == [{"index": 1, "relevance_score": scores[1]}]


@pytest.mark.cpu_backend
def test_a_result_has_the_same_bits_alone_and_under_load(server):
    texts = [LONG[: 3 + 7 * index] for index in range(20)]  # More than the slots.
    routes = (lambda x: embed(server, x), lambda x: score(server, text_1=QUERY, text_2=x))
    alone = [[ask([text])[0] for text in texts] for ask in routes]
    steps = server.metric("steps_total", model_name="embed")
    with ThreadPoolExecutor(5) as clients:
        chat = clients.submit(server.chat, model="chat", max_tokens=50)
        assert list(clients.map(lambda ask: ask(texts), routes * 2)) == alone * 2
    assert chat.result().status == 200
    assert server.metric("steps_total", model_name="embed") - steps < 2 * len(texts)
    wait_until(server.is_idle)


def test_inputs_are_counted_like_prompts(server):
    before = server.metric("prompt_tokens_total", model_name="embed")
    tokens = post(server, "embeddings", input=TEXTS).json["usage"]["prompt_tokens"]
    assert server.metric("prompt_tokens_total", model_name="embed") - before == tokens
    assert server.metric("generation_tokens_total", model_name="embed") == 0


@pytest.mark.parametrize(
    ("route", "fields", "able"),
    [
        ("embeddings", {"model": "chat", "input": "a"}, "embed"),
        ("embeddings", {"model": "rerank", "input": "a"}, "embed"),
        ("score", {"model": "embed", "text_1": "a", "text_2": "b"}, "rerank"),
        ("completions", {"model": "embed", "prompt": "a", "stream": True}, "chat"),
        ("responses", {"model": "rerank", "input": "a"}, "chat"),
    ],
)
def test_the_wrong_task_names_the_model_that_has_it(server, route, fields, able):
    error = post(server, route, **fields).error(400)
    assert (error["code"], error["param"]) == ("wrong_task", "model")
    assert error["message"].endswith(f"Use '{able}'.")


def test_the_terminal_chat_defaults_to_the_model_that_generates(server):
    async def default():
        async with connect(root := api_root(server.url), None) as http:
            return await first_model(http, root)

    listed = server.request("/v1/models").json["data"]
    assert [each.get("task") for each in listed] == ["embed", "score", None]
    assert asyncio.run(default()) == "chat"


def test_a_batch_file_may_mix_the_routes(server, tmp_path):
    bodies = {
        "/v1/embeddings": {"model": "embed", "input": QUERY},
        "/v1/score": {"model": "rerank", "text_1": QUERY, "text_2": TEXTS[0]},
    }
    with closing(Batch(tmp_path)) as batch:
        batch.write({"custom_id": url, "url": url, "body": body} for url, body in bodies.items())
        assert batch.run("--url", server.url) == 0
        for url, body in bodies.items():
            assert batch.responses[url]["body"]["data"] == server.request(url, body).json["data"]


def test_bodies_just_past_a_limit_are_refused(server):
    past = [each for each in pooling_cases() if each.shape.startswith(("an input", "a longer"))]
    assert [server.request(each.path, each.body()).status for each in past] == [400] * 7


def test_a_changed_pooling_file_is_reloaded(tmp_path):
    make_pooling_model(tmp_path, mode="mean")
    with Server(tmp_path) as server:
        [before] = embed(server, [5, 6, 7], model=None)
        write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "cls"})
        assert server.request("/v1/config/reload", b"").status == 201
        assert cosines(before, embed(server, [5, 6, 7], model=None)[0]) < 0.999
        assert "v1/embeddings" in server.log  # The example that it prints at start.


def test_a_task_that_no_model_has(tiny_server):
    error = tiny_server.request("/v1/embeddings", {"input": "a"}).error(400)
    assert error["message"].endswith("No model served here does.")


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": [[]]}, "input"),
        ("embeddings", {"input": [1, "a"]}, "input"),
        ("embeddings", {"input": [100_257]}, "input"),
        ("embeddings", {"input": [-1]}, "input"),
        ("embeddings", {"input": ["a"] * 4097}, "input"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("embeddings", {"input": "a", "embedding_type": "binary"}, "embedding_type"),
        ("embeddings", {"input": "a", "input_type": "query"}, "input_type"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ("rerank", {"query": "a"}, "documents"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": ["a"], "texts": ["a"]}, "documents"),
        ("rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents[0].text"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("score", {"text_1": "a"}, "text_2"),
        ("score", {"text_1": "a", "queries": "a", "text_2": "b"}, "text_1"),
        ("score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1"),
    ],
)
def test_a_bad_body_names_its_field(server, route, fields, param):
    assert post(server, route, **fields).error(400)["param"] == param
