import logging
from types import SimpleNamespace

from app.summary import describe_model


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
