"""Where images stand in the prompts of different chat templates, and what they may cost."""

import os
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from llm.errors import RequestError
from llm.frontend import job_factory
from llm.frontend.request import Chat, Image, Message, Request, Tool, ToolCall
from tests.support.engine import Harness
from tests.support.vision import data_url, make_vision_checkpoint, picture, request_for

FOLDER = os.environ.get("CHAT_TEMPLATES")
IMAGE = Image(url=data_url(picture()))
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}; {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT = Chat(
    (
        Message("system", "Be brief."),
        Message("user", "What is it?", images=(IMAGE,)),
        Message("assistant", "", tool_calls=(ToolCall("abcdefghi", "zoom", "{}"),)),
        Message("tool", "Zoomed in.", tool_call_id="abcdefghi", images=(IMAGE,)),
        Message("assistant", "A blur."),
        Message("user", "Are you sure?"),
    ),
    tools=(Tool("zoom", "Zooms in.", {"type": "object", "properties": {}}),),
)


def assert_shows_everything(folder, template):
    jobs = Harness(folder, chat_template=template).model.jobs
    [pending] = jobs.prepare(Request(prompts=(CHAT,), max_tokens=0))
    prompt = jobs.vocabulary.tokenizer.decode(pending.job.prompt.tolist())
    places = [prompt.index(each.content) for each in CHAT.messages if each.content]
    assert places == sorted(places)
    assert len(pending.job.media.spans) == 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("vision"), "idefics3")


def test_a_template_that_takes_only_parts_shows_messages_without_images_too(folder):
    assert_shows_everything(folder, ONLY_PARTS)


@pytest.mark.skipif(not FOLDER, reason="CHAT_TEMPLATES names no folder of chat templates")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "Qwen3.5-4B"),
        ("gemma4", "google-gemma-4-31B-it"),
        ("mistral3", "Mistral-Small-3.2-24B-Instruct-2506"),
        ("mistral3", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_a_published_template_shows_a_users_image_and_a_tools(family, name, tmp_path):
    template = str(Path(FOLDER, f"{name}.jinja"))
    assert_shows_everything(make_vision_checkpoint(tmp_path, family), template)


def test_images_tokens_are_limited_even_if_a_request_only_counts_them(folder):
    jobs = Harness(folder, max_model_len=32).model.jobs
    request = replace(request_for(*[picture()] * 20), max_tokens=0)
    assert len(jobs.prepare(request)[0].job.media.spans) == 20
    with (
        mock.patch.object(job_factory, "_COUNTED_IMAGE_TOKENS", 100),
        pytest.raises(RequestError, match="at least"),
    ):
        jobs.prepare(request)
