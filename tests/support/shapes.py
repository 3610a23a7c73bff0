"""Validates replies and stream events with the types of OpenAI's and Anthropic's own SDKs."""

import json
import re
from array import array
from base64 import b64decode
from functools import cache

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
from pydantic import BaseModel, TypeAdapter

# For each route: the type of a whole reply, and the type of a stream's events.
_ROUTES = {
    "chat/completions": (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    "completions": (openai.types.Completion, openai.types.Completion),
    "embeddings": (openai.types.CreateEmbeddingResponse, None),
    "responses/input_tokens": (openai.types.responses.InputTokenCountResponse, None),
    "responses(/[^/]+)?": (
        openai.types.responses.Response,
        openai.types.responses.ResponseStreamEvent,
    ),
    "messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "messages/count_tokens": (anthropic.types.MessageTokensCount, None),
    "models/.+": (openai.types.Model, None),
}
# The SDKs' types accept any further field, which would hide a misspelt one. These are meant.
_EXTENSIONS = {
    "ResponseCustomToolCall": {"status"},  # Without it, a call that was cut would look whole.
    "ChatCompletionMessage": {"reasoning", "reasoning_content"},
    "ChoiceDelta": {"reasoning", "reasoning_content"},
    "CompletionChoice": {"prompt_logprobs"},
    "InvalidRequestErrorObject": {"details"},  # Anthropic's tool runner reads it.
    "Logprob": {"bytes"},  # In the Responses API's text events, as in its other logprobs.
    "LogprobTopLogprob": {"bytes"},
    "Message": {"context_management"},  # This and the next two are in the SDK's beta types.
    "MessageTokensCount": {"context_management"},
    "RawMessageDeltaEvent": {"context_management"},
    # Anthropic's clients get their own fields beside OpenAI's.
    "Model": {"max_model_len", "parent", "type", "display_name", "created_at", "lifecycle"}
    | {"max_input_tokens", "max_tokens", "task", "reads_images", "alias_of"},
    "Response": {"store"},
    "ResponseErrorEvent": {"error"},
    "ResponseFunctionCallArgumentsDoneEvent": {"name"},
}


def check_reply(method, path, status, content_type, text):
    """Checks a reply on one of the SDKs' routes, and ignores the other routes."""
    route = re.fullmatch(r"/v[13]/(.+)", path)
    if not route or method not in ("GET", "POST"):
        return
    route = route[1]
    is_anthropic = route.startswith("messages")
    types = next((types for key, types in _ROUTES.items() if re.fullmatch(key, route)), None)
    if status >= 400:
        _check_error(json.loads(text), is_anthropic)
    elif route == "models":
        for model in json.loads(text)["data"]:
            check_shape(model, openai.types.Model)
    elif types and content_type.startswith("text/event-stream"):
        for line in text.split("\n"):
            if line.startswith("data: ") and line != "data: [DONE]":
                _check_event(json.loads(line.removeprefix("data: ")), types[1], is_anthropic)
    elif types:
        check_shape(json.loads(text), types[0])


def check_shape(body, sdk_type):
    """Validates strictly, so that no value is converted, and refuses unknown fields."""
    if sdk_type is openai.types.Completion:
        _remove_nulls_that_the_sdk_omits(body)
    if sdk_type is openai.types.CreateEmbeddingResponse:
        for item in body["data"]:  # The SDK's type is that of a reply whose base64 it has decoded.
            if isinstance(item["embedding"], str):
                item["embedding"] = array("f", b64decode(item["embedding"], validate=True)).tolist()
    _refuse_unknown_fields(_adapter(sdk_type).validate_python(body, strict=True))


@cache
def _adapter(sdk_type):
    return TypeAdapter(sdk_type)


def _check_error(body, is_anthropic):
    if is_anthropic:
        check_shape(body, anthropic.types.ErrorResponse)
    else:
        check_shape(body["error"], openai.types.ErrorObject)


def _check_event(event, event_type, is_anthropic):
    # Of the streams' types, only the Responses API's has an error event.
    if "error" in event and event_type is not openai.types.responses.ResponseStreamEvent:
        _check_error(event, is_anthropic)
    else:
        check_shape(event, event_type)


def _remove_nulls_that_the_sdk_omits(completion):
    """The SDK has one type for whole completions and chunks, and it lacks two needed nulls.

    A chunk has no finish reason until the last, and an echoed prompt's first token has no logprob.
    """
    for choice in completion["choices"]:
        if choice["finish_reason"] is None and not completion.get("usage"):
            choice["finish_reason"] = "length"
        if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
            del logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]


def _refuse_unknown_fields(value):
    if isinstance(value, BaseModel):
        name = type(value).__name__
        unknown = value.model_extra.keys() - _EXTENSIONS.get(name, set())
        assert not unknown, f"{name} has no field {', '.join(sorted(unknown))}"
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            if isinstance(item, BaseModel | list):
                _refuse_unknown_fields(item)
