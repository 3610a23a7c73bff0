"""Large bodies and replies, over HTTP. `benchmarks.endurance bodies` sends all of the cases."""

import pytest

from app.config.live import LiveConfig
from app.http.connections import Connections
from app.http.routes import build_app
from app.state import ServerState
from benchmarks.endurance.bodies import bodies
from benchmarks.endurance.body_cases import cases, pooling_cases
from benchmarks.harness import Server as Measured
from pool.catalog import Catalog
from tests.support.settings import resolved_config

SAMPLE = {
    "/v1/chat/completions arrays in a variable",
    "/v1/chat/completions gzip of a gigabyte",
    "/v1/messages a million parts",
    "/v1/responses references to one long item",
    "/v1/completions millions of prompts",
}


def test_every_route_that_reads_a_body_has_cases():
    state = ServerState(Catalog(), LiveConfig(lambda files: resolved_config()))
    routes = build_app(state, Connections(int)).router.routes()
    posts = {route.resource.canonical for route in routes if route.method == "POST"}
    bare = {path.removeprefix("/v1").removeprefix("/v3") for path in posts} - {"/config/reload"}
    assert bare <= {case.path.removeprefix("/v1") for case in (*cases(), *pooling_cases())}


@pytest.mark.cpu_backend
def test_the_largest_bodies_get_their_status_within_their_memory(tiny_server):
    server = Measured(tiny_server.url, tiny_server.process.pid, ready_s=0)
    results = list(bodies(server, (case for case in cases() if case.name in SAMPLE)))
    assert len(results) == len(SAMPLE)
    for result in results:
        assert result.status == result.case.status, result.row()
        assert result.growth_mb < result.allowed_mb, result.row()


def test_a_reply_of_many_pieces_arrives_whole(tiny_server):
    text = "é\u2028" * 40_000
    tokens = tiny_server.request("/tokenize", {"prompt": text}).json["tokens"]
    assert tiny_server.request("/detokenize", {"tokens": tokens * 2}).json["prompt"] == text * 2
    fields = {"prompt": [tokens, "a", tokens], "max_tokens": 0, "echo": True, "stream": True}
    chunks = tiny_server.request("/v1/completions", fields).chunks
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == f"{text}a{text}"


def test_a_large_stored_response_reads_back_and_goes_on(tiny_server):
    long = [{"role": "user", "content": f"{n} " * 2000} for n in range(60)]
    fields = {"input": [*long, {"role": "user", "content": "Hi"}], "truncation": "auto"}
    fields |= {"max_output_tokens": 1, "text": {"format": {"type": "text"}}}
    first = tiny_server.request("/v1/responses", fields).json
    path = f"/v1/responses/{first['id']}"
    assert tiny_server.request(path).json == first
    page = tiny_server.request(f"{path}/input_items?order=asc&limit=60").json
    assert [item["content"][0]["text"] for item in page["data"]] == [m["content"] for m in long]
    following = fields | {"input": "Go on", "previous_response_id": first["id"]}
    assert tiny_server.request("/v1/responses", following).json["store"]
