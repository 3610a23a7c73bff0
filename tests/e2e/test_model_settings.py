"""A model's aliases, and the server's defaults for sampling and for its template."""

import pytest

from tests.support.server import Server

TEMPLATE = "{{ mood }} {{ name }} {{ enable_thinking }} {{ messages[0].content }}"


class Served:
    def __init__(self, path, model):
        self.path, self.model = path, model

    def write(self, names):
        self.path.with_suffix(".new").write_text(
            f"model = '{self.model}'\nserved_model_name = {names}\nchat_template = '{TEMPLATE}'\n"
            "override_generation_config = {temperature = 0, max_new_tokens = 6}\n"
            "[default_chat_template_kwargs]\nmood = 'calm'\nname = 'Kim'\nenable_thinking = false\n"
        )
        self.path.with_suffix(".new").replace(self.path)

    def rename(self, names):
        self.write(names)
        assert self.server.request("/v1/config/reload", b"").status in (200, 201)


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    served = Served(tmp_path_factory.mktemp("aliases") / "hotslot.toml", tiny)
    served.write(["own"])
    with Server(None, "--config", served.path) as served.server:
        yield served
        assert "Traceback" not in served.server.log


def test_aliases_come_and_go_without_loading_the_weights_again(served):
    server = served.server
    served.rename(["own", "other"])
    assert server.chat(model="other").json["model"] == "own"
    assert server.chat(model="own, other").json["model"] == "own"
    assert server.chat(model="own,third").error(404)
    assert "'own', 'other'" in server.chat(model="claude-haiku-4-5").error(404)["message"]
    served.rename(["own", "*"])
    assert server.chat(model="claude-haiku-4-5").json["model"] == "own"
    assert [model.id for model in server.client.models.list()] == ["own"]
    assert server.client.models.retrieve("any/name").id == "any/name"
    metrics = server.request("/metrics").text
    assert 'model_name="own"' in metrics
    assert not any(name in metrics for name in ("other", "claude", "any/name", '"*"'))
    served.rename(["own"])
    assert server.chat(model="other").error(404)
    assert server.log.count("Loading own") == 1


def test_anthropics_client_pages_through_the_names(served):
    served.rename(["own", "b", "c"])
    models = served.server.anthropic.models
    assert [model.id for model in models.list(limit=2)] == ["own", "b", "c"]
    assert [model.id for model in models.list(limit=1, before_id="c")] == ["b", "own"]
    assert (models.list(limit=2).has_more, models.list().has_more) == (True, False)
    assert not models.list(lifecycle=["retired"]).data
    model = models.retrieve("b")
    assert model == models.list().data[1]
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", "own", 1024)
    assert model.created_at.timestamp() == served.server.client.models.retrieve("b").created


def test_sampling_defaults_apply_unless_the_request_has_its_own(served):
    def reply(**fields):
        return served.server.chat(max_tokens=50, ignore_eos=True, seed=1, **fields)

    assert reply(temperature=None).content == reply(temperature=0).content
    assert reply(temperature=1).content != reply(temperature=0).content
    assert reply().json["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "calm Kim False Hi"),
        ({"chat_template_kwargs": {"mood": "glad", "enable_thinking": True}}, "glad Kim True Hi"),
        ({"reasoning_effort": "high"}, "calm Kim True Hi"),
    ],
)
def test_template_defaults_lie_under_the_requests_own(served, fields, prompt):
    plain = {"prompt": prompt, "temperature": 0, "max_tokens": 6}
    expected = served.server.request("/v1/completions", plain).json["choices"][0]["text"]
    assert served.server.chat(**fields).content.strip() == expected.strip()
