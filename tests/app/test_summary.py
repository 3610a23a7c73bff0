import logging
from types import SimpleNamespace

from app.summary import describe_model, describe_server


def test_the_longest_name_sets_where_the_texts_start(caplog):
    facts = {"Device": "cpu", "Prompt cache": "up to 1.0 GiB"}
    with caplog.at_level(logging.INFO):
        describe_model("m", SimpleNamespace(replicas=None, facts=facts, pool="4 slots"))
    assert caplog.messages[0].splitlines() == [
        "Loaded m",
        "  Device        cpu",
        "  Prompt cache  up to 1.0 GiB",
        "  Pool          4 slots",
    ]


def test_the_start_ends_with_the_address_the_models_their_memory_and_a_command(caplog):
    def stats(task, memory):
        pool, facts = SimpleNamespace(slots=4), {"Memory": memory}
        return SimpleNamespace(task=task, max_model_len=2048, pool=pool, replicas=None, facts=facts)

    models = {"e": stats("embed", "1 GiB"), "m": stats("generate", "3 GiB")}
    with caplog.at_level(logging.INFO):
        describe_server("http://0.0.0.0:8000", models, needs_key=False)
    *lines, curl = caplog.messages[0].splitlines()
    assert lines == [
        "Serving e, m on http://0.0.0.0:8000",
        "  Model     e, with a context of 2,048 tokens and 4 slots",
        "  Model     m, with a context of 2,048 tokens and 4 slots",
        "  Memory    3 GiB",
        "  API       http://127.0.0.1:8000/v1",
        "  Browser   http://127.0.0.1:8000/",
        "  Terminal  hotslot chat http://127.0.0.1:8000",
    ]
    assert """8000/v1/chat/completions -d '{"model": "m",""" in curl
