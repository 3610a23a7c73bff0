"""The Gaudi path on a CPU. `make test-hpu` runs this folder's other tests on it too."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import SMOL
from tests.support.server import Server, user

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


def test_a_real_model_answers_many_clients():
    flags = "--backend", "hpu", "--device", "cpu", "--max-num-batched-tokens", 24
    with Server(SMOL, *flags) as server, ThreadPoolExecutor(4) as clients:

        def capital(country, **fields):
            question = user(f"What is the capital of {country}?")
            return server.chat(messages=question, max_tokens=12, **fields).content

        for reply, city in zip(clients.map(capital, CAPITALS), CAPITALS.values(), strict=True):
            assert city in reply
        schema = {"name": "city", "schema": {"enum": list(CAPITALS.values())}}
        constrained = {"type": "json_schema", "json_schema": schema}
        reply = capital("Italy", response_format=constrained, temperature=1, top_p=0.9)
        assert json.loads(reply) in CAPITALS.values()
        assert server.metric("prefix_cache_hits_total") >= 32
        assert "Back end  hpu" in server.log
