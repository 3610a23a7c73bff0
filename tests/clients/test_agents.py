from functools import partial

import pytest

pytestmark = pytest.mark.clients


@pytest.fixture(params=["responses", "chat"])
def job(python_job, request):
    return partial(python_job, "with_agents.py", request.param)


def test_an_agent_uses_its_tool(job):
    result = job("tool")
    assert result["items"] == ["tool_call_item", "tool_call_output_item", "message_output_item"]
    assert result["tool_outputs"] == ["It is 17 degrees in Paris."]
    assert "17" in result["text"]
    assert result["output_tokens"] > 0


def test_a_streamed_run_equals_a_whole_one(job):
    whole, streamed = job("tool"), job("streamed_tool")
    assert len(streamed["pieces"]) > 1
    assert "".join(streamed["pieces"]) == whole["text"]
    assert {name: streamed[name] for name in whole} == whole


def test_the_output_has_the_type_asked_for(job):
    assert job("structured") == {"name": "Ada", "age": 36}


def test_a_run_goes_on_from_the_items_of_the_last(job):
    assert "Ada" in job("history")["text"]


def test_another_agent_answers_after_a_handoff(job):
    result = job("handoff")
    assert result["items"] == ["handoff_call_item", "handoff_output_item", "message_output_item"]
    assert result["agent"] == "Geographer"
    assert "Paris" in result["text"]
