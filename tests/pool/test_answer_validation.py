"""The validation of finished answers, in real validator processes."""

import asyncio
import json
import socket
import threading
from types import SimpleNamespace

import pytest

from llm.frontend.events import CallStart, Failed, Finished, Text, Token, Usage
from llm.frontend.request import Constraint, Request
from pool import answer_validation
from tests.support.engine import DEADLINE

APPROXIMATE = SimpleNamespace(is_approximate=True)
STOPPED = Finished(0, "stop", Usage())
NOTHING = {"not": {}}


async def passed_on(schema, *events, grammar=APPROXIMATE, tenant=""):
    async def batches():
        yield list(events)

    request = Request(prompts=(), constraint=Constraint("json", schema, "p"), tenant=tenant)
    checked = answer_validation.validated(batches(), request, grammar)
    return [event async for batch in checked for event in batch]


async def ending(schema, value):
    return (await passed_on(schema, Token(0, [Text(json.dumps(value))]), STOPPED))[-1]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"uniqueItems": True}, [1, True, [1], {"a": 1}], [{"a": 1}, {"a": 1.0}], "uniqueItems"),
        ({"multipleOf": 0.01}, 0.07, 0.075, "multipleOf"),
        ({"pattern": r"^(?<a>\p{L})\b"}, "é b", "éb", "pattern"),
        ({"patternProperties": {r"\p{Lu}": {"type": "null"}}}, {"é": 1}, {"É": 1}, "type"),
        (
            {"patternProperties": {r"\p{Lu}": {}}, "additionalProperties": False},
            {"É": 1},
            {"é": 1},
            "additionalProperties",
        ),
        ({"not": {"format": "date"}}, "2023-02-29", "2024-02-29", "not"),
        ({"items": [{}], "additionalItems": False}, [1], [1, 2], "additionalItems"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "dependencies"),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1, "exclusiveMinimum"),
        ({"type": "INTEGER", "maximum": 2**63, "nullable": True}, None, 2**63 + 1, "maximum"),
    ],
    ids=str,
)
async def test_an_invalid_answer_fails_by_its_keyword(schema, valid, invalid, keyword):
    assert await ending(schema, valid) == STOPPED
    failed = await ending(schema, invalid)
    assert f"`{keyword}`" in failed.message
    assert (failed.code, failed.param) == ("invalid_answer", "p")


@pytest.mark.parametrize(
    "events",
    [
        [Token(0, [Text("[1")]), Finished(0, "length", Usage())],
        [Token(0, [Text("[1")]), Finished(0, "stop", Usage(), stop=",")],
        [Token(0, [CallStart(0, "f")]), Finished(0, "tool_calls", Usage())],
    ],
    ids=["length", "stop string", "calls"],
)
async def test_only_a_finished_answer_is_validated(events):
    assert await passed_on(NOTHING, *events) == events


async def test_an_exact_grammars_answer_is_not_validated():
    exact = SimpleNamespace(is_approximate=False)
    assert (await passed_on(NOTHING, Token(0, [Text("1")]), STOPPED, grammar=exact))[-1] == STOPPED


async def test_each_choice_is_validated_alone_and_the_first_failure_ends_all():
    tokens = [Token(choice, [Text(text)]) for choice, text in [(0, "1"), (1, "3"), (0, "2")]]
    ends = [Finished(choice, "stop", Usage()) for choice in range(3)]
    *before, failed = await passed_on({"const": 12}, *tokens, *ends)
    assert before == [*tokens, ends[0]]
    assert isinstance(failed, Failed)


async def test_thousands_of_unique_objects_pass():
    assert await ending({"uniqueItems": True}, [{"n": n} for n in range(20_000)]) == STOPPED


async def test_an_endless_validation_is_ended_while_others_go_on(monkeypatch):
    monkeypatch.setattr(answer_validation, "MAX_SECONDS", 0.3)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    backtracking, multiplying, plain = await asyncio.gather(
        ending({"pattern": r"^(a|aa)+\1$"}, "a" * 80 + "b"),
        ending({"$ref": "#/$defs/d0", "$defs": doubling | {"d60": {}}}, 1),
        ending({}, 1),
    )
    assert "took over 0.3 seconds" in backtracking.message
    assert "took over 0.3 seconds" in multiplying.message
    assert plain == await ending({}, 1) == STOPPED


async def test_one_keys_slow_validations_delay_no_other_key(monkeypatch):
    release, find_fault = threading.Event(), answer_validation._find_fault

    def held(schema, answer):
        assert answer != "1" or release.wait(DEADLINE)
        return find_fault(schema, answer)

    def validation(answer, tenant):
        return asyncio.create_task(passed_on({}, Token(0, [Text(answer)]), STOPPED, tenant=tenant))

    monkeypatch.setattr(answer_validation, "_find_fault", held)
    slow = [validation("1", "heavy") for _ in range(10)]
    assert (await validation("2", "light"))[-1] == STOPPED
    assert not any(task.done() for task in slow)
    release.set()
    assert all(events[-1] == STOPPED for events in await asyncio.gather(*slow))


async def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert address in (await ending({"not": {"$ref": address}}, 1)).message
        with pytest.raises(BlockingIOError):
            listener.accept()
