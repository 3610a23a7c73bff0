from functools import partial

import pytest

pytestmark = pytest.mark.clients


@pytest.fixture(params=["chat", "responses", "messages"])
def job(python_job, request):
    return partial(python_job, "with_langchain.py", request.param)


def test_a_stream_has_the_text_and_usage_of_a_whole_reply(job):
    whole, streamed = job("invoke"), job("stream")
    assert "Paris" in whole["text"]
    assert len(streamed["pieces"]) > 1
    assert "".join(streamed["pieces"]) == whole["text"]
    for count in ("input_tokens", "output_tokens"):
        assert streamed["usage"][count] == whole["usage"][count] > 0


def test_a_bound_tool_is_called_and_its_answer_used(job):
    result = job("tool")
    assert result["calls"] == [["get_weather", {"city": "Paris"}]]
    assert "17" in result["text"]


def test_an_agent_runs_its_own_loop(job):
    result = job("agent")
    assert result["turns"] == ["human", "ai", "tool", "ai"]
    assert "17" in result["text"]


def test_structured_output_is_parsed(job):
    assert job("structured") == {"name": "Ada", "age": 36}
