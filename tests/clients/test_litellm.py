from functools import partial

import pytest

pytestmark = pytest.mark.clients


@pytest.fixture(params=["openai", "hosted_vllm", "anthropic"])
def job(python_job, request):
    return partial(python_job, "with_litellm.py", request.param)


def test_a_stream_has_the_text_and_usage_of_a_whole_reply(job):
    whole, streamed = job("completion"), job("stream")
    assert "Paris" in whole["text"]
    assert len(streamed["pieces"]) > 1
    assert "".join(streamed["pieces"]) == whole["text"]
    for count in ("prompt_tokens", "completion_tokens"):
        assert streamed["usage"][count] == whole["usage"][count] > 0


def test_a_tool_is_called_and_its_answer_used(job):
    result = job("tool")
    assert result["calls"] == [["get_weather", {"city": "Paris"}]]
    assert "17" in result["text"]


def test_the_reply_has_the_format_asked_for(job):
    assert job("structured") == {"name": "Ada", "age": 36}


def test_responses_are_the_same_streamed_and_not(job):
    result = job("responses")
    assert "Paris" in result["text"]
    assert "".join(result["pieces"]) == result["text"]
