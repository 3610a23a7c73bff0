"""Reads a reply, streamed or not, into one shape, and checks what holds for every reply."""

import json
from dataclasses import dataclass, field
from itertools import groupby


@dataclass
class Choice:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # Of [name, arguments].
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def add(self, fields, logprobs):
        self.content += fields.get("content") or ""
        self.reasoning += fields.get("reasoning", "")
        assert fields.get("reasoning") == fields.get("reasoning_content")
        assert fields.get("tool_calls") != []
        self.logprobs += logprobs["content"] if logprobs else []


@dataclass
class Answer:
    choices: list
    usage: dict

    @property
    def only(self):
        [choice] = self.choices
        return choice


def read_whole(body):
    choices, ids = [], []
    for index, given in enumerate(body["choices"]):
        assert given["index"] == index
        message, choice = given["message"], Choice(finish_reason=given["finish_reason"])
        assert {"role", "content", "refusal"} <= message.keys()
        choice.add(message, given["logprobs"])
        for call in message.get("tool_calls", []):
            ids.append(call["id"])
            choice.calls.append([call["function"]["name"], call["function"]["arguments"]])
        choices.append(choice)
    assert len(set(ids)) == len(ids)
    return Answer(choices, body["usage"])


def read_stream(chunks):
    """Joins a stream's chunks into an answer. The last chunk must hold the usage."""
    choices, ids = {}, []
    assert len({chunk["id"] for chunk in chunks}) == 1
    for chunk in chunks:
        for given in chunk["choices"]:
            delta = given["delta"]
            assert delta.get("role") == (None if given["index"] in choices else "assistant")
            choice = choices.setdefault(given["index"], Choice())
            assert choice.finish_reason is None
            choice.finish_reason = given["finish_reason"]
            choice.add(delta, given["logprobs"])
            for call in delta.get("tool_calls", []):
                if call["index"] == len(choice.calls):
                    assert call["type"] == "function"
                    ids.append(call["id"])
                    choice.calls.append([call["function"]["name"], ""])
                else:
                    assert call["index"] == len(choice.calls) - 1
                    assert (*call, *call["function"]) == ("index", "function", "arguments")
                choice.calls[-1][1] += call["function"]["arguments"]
    assert len(set(ids)) == len(ids)
    assert all(choice.finish_reason for choice in choices.values())
    return Answer([choices[index] for index in range(len(choices))], chunks[-1]["usage"])


def read_events(text):
    """Parses a stream of named events, and checks that each name is the event's type."""
    frames = [frame.split("\n") for frame in text.split("\n\n")[:-1] if not frame.startswith(":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def read_response_stream(events):
    """Returns the last event's response, after checking it against the deltas."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response, inner = events[-1]["response"], events[2:-1]
    assert events[-1]["type"] == f"response.{response['status']}"
    for index, item in enumerate(response["output"]):
        added, *middle, done = (event for event in inner if event["output_index"] == index)
        assert (added["item"]["status"], added["item"].get("content", [])) == ("in_progress", [])
        assert done["item"] == item
        assert {event["item_id"] for event in middle} == {added["item"]["id"], item["id"]}
        kinds = [kind for kind, _ in groupby(e["type"].rpartition(".")[2] for e in middle)]
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert kinds == ["added"] * ("content" in item) + ["delta"] * bool(text) + ["done"]
        assert "".join(event.get("delta", "") for event in middle) == text
    assert [event["output_index"] for event in inner] == sorted(e["output_index"] for e in inner)
    return response
