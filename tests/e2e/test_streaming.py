import openai
import pytest

from tests.support.server import user, wait_until

COUNT = user("Count from one to ten in words.")


def finish_reasons(chunks):
    return [c["finish_reason"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]]


def both_ways(server, **fields):
    choice = server.both_ways(**fields)
    return choice.content, choice.finish_reason


def test_the_openai_sdk_gets_a_real_answer(smol):
    fields = {"model": smol.name, "messages": user("What is the capital of France?")}
    # Unlike `smol.client`, this one reads a stream as it arrives.
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0)
    whole = client.chat.completions.create(**fields, temperature=0)
    with client.chat.completions.stream(**fields, temperature=0) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason == "stop"


def test_a_stream_has_the_role_first_one_id_and_one_finish_reason(smol):
    chunks = smol.chat(stream=True).chunks
    first, *rest = (chunk["choices"][0]["delta"] for chunk in chunks)
    assert first["role"] == "assistant"
    assert not any("role" in delta for delta in rest)
    assert finish_reasons(chunks) == finish_reasons(chunks[-1:]) == ["length"]
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_a_stream_has_usage_only_when_asked_for(smol):
    *chunks, last = smol.chat(stream=True, stream_options={"include_usage": True}).chunks
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in chunks)
    for options in (None, {"include_usage": False}):
        chunks = smol.chat(stream=True, stream_options=options).chunks
        assert all("usage" not in chunk and chunk["choices"] for chunk in chunks)


def test_a_stop_string_across_tokens_is_never_sent(smol):
    text = smol.chat(messages=COUNT, max_tokens=16).content
    stop = text[7:19]
    expected = (text[: text.index(stop)], "stop")
    assert both_ways(smol, messages=COUNT, max_tokens=16, stop=stop) == expected
    assert both_ways(smol, messages=COUNT, max_tokens=16, stop=["@@", stop]) == expected


def test_a_held_prefix_is_flushed(smol):
    text = smol.chat(messages=COUNT).content
    stops = [text[2:9] + "@", text[-6:] + "@"]
    assert both_ways(smol, messages=COUNT, stop=stops) == (text, "length")


def test_a_character_split_over_tokens_is_sent_only_when_whole(smol, tokenizer):
    messages = [*user("😀😀😀"), {"role": "assistant", "content": "😀😀😀"}] * 4 + user("😀😀😀")
    assert len(tokenizer.encode("😀")) == 3
    bias = dict.fromkeys(tokenizer.encode("😀"), 30)
    texts = [both_ways(smol, messages=messages, logit_bias=bias, max_tokens=n)[0] for n in (5, 6)]
    assert texts == ["😀", "😀😀"]


def test_a_stream_asks_for_no_buffering_and_flushes_each_event(smol):
    with smol.connect(stream=True, max_tokens=8000, ignore_eos=True) as connection:
        received = b""
        while received.count(b"data: ") < 3:
            received += connection.recv(4096)
        assert smol.metric("num_requests_running") == 1
    assert b"X-Accel-Buffering: no\r\n" in received
    assert b"Content-Type: text/event-stream" in received
    wait_until(smol.is_idle)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_end_token_stops_a_reply_unless_ignored(smol, ignore_eos):
    result = both_ways(smol, logit_bias={2: 100}, ignore_eos=ignore_eos)
    assert result == ("", "length" if ignore_eos else "stop")
