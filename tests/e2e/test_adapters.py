"""LoRA adapters through a real server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import make_adapter
from tests.support.engine import random_prompt
from tests.support.hooks import GATE_VARIABLE
from tests.support.server import Server, user, wait_until

pytestmark = pytest.mark.cpu_backend

BODY = {"prompt": random_prompt(300), "max_tokens": 4, "temperature": 0, "logprobs": 3}
NAMES = ("base", "sql", "poet")


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: make_adapter(tiny, folder / name, seed) for seed, name in enumerate(NAMES[1:])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


def write_config(folder, adapters):
    table = "".join(f"{name} = {json.dumps(str(path))}\n" for name, path in adapters.items())
    (folder / "new").write_text(f'served_model_name = ["base"]\n[lora_modules]\n{table}')
    return (folder / "new").replace(folder / "hotslot.toml")


@pytest.fixture(scope="module")
def server(tiny, adapters, folder):
    flags = ["--config", write_config(folder, adapters), "--prompt-cache-dir", folder / "cache"]
    flags += ["--logits-processor", "tests.support.hooks:faulty"]
    with Server(tiny, *flags, environment={GATE_VARIABLE: str(folder / "gate")}) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, model):
    """Returns how many tokens were cached, and the choices with their logprobs."""
    reply = server.request("/v1/completions", BODY | {"model": model})
    assert reply.status == 200, reply.text
    assert reply.json["model"] == model
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"], reply.json["choices"]


@pytest.fixture(scope="module")
def answers(server):
    cached, choices = zip(*(complete(server, name) for name in NAMES), strict=True)
    assert cached == (0, 0, 0)
    assert len(set(map(json.dumps, choices))) == len(NAMES)
    return dict(zip(NAMES, choices, strict=True))


def test_adapters_are_listed_and_counted_under_their_own_names(server, answers):
    listed = {model.id: model.model_extra.get("parent") for model in server.client.models.list()}
    assert listed == {"base": None, "sql": "base", "poet": "base"}
    assert server.request("/v2/models/sql/ready").status == 200
    assert "'sql', 'poet'" in server.chat(model="other").error(404)["message"]
    assert server.chat().json["model"] == "base"
    assert server.metric("e2e_request_latency_seconds_count", model_name="poet") == 1


def test_every_protocol_chooses_the_adapter_by_the_model(server):
    def texts(model):
        options = {"model": model, "extra_body": {"temperature": 0}}
        message = server.anthropic.messages.create(messages=user("Hi"), max_tokens=16, **options)
        response = server.client.responses.create(input="Hi", max_output_tokens=16, **options)
        assert message.model == response.model == model
        chat = server.chat(model=model, max_tokens=16).content
        return {chat.strip(), message.content[0].text.strip(), response.output_text.strip()}

    [base], [adapted] = texts("base"), texts("sql")
    assert base != adapted


def test_clients_at_once_get_the_answers_that_they_get_alone(server, answers):
    with ThreadPoolExecutor(9) as threads:
        replies = list(threads.map(lambda name: complete(server, name), NAMES * 3))
    assert replies == [(288, answers[name]) for name in NAMES * 3]


def test_on_disk_a_prompt_belongs_to_one_adapters_files(tiny, adapters, answers, folder):
    wait_until(lambda: len(list(folder.glob("cache/*.hotslot"))) > len(NAMES) * (300 // 32))
    modules = [f"sql={adapters['sql']}", f"poet={adapters['sql']}"]
    cache = shutil.copytree(folder / "cache", folder / "copy")
    with Server(tiny, "--prompt-cache-dir", cache, "--lora-modules", *modules) as restarted:
        assert complete(restarted, "sql") == (288, answers["sql"])
        assert complete(restarted, "poet") == (0, answers["sql"])


def test_an_adapter_is_served_in_place_of_its_base(adapters, answers):
    with Server(adapters["poet"]) as server:
        assert complete(server, server.name) == (0, answers["poet"])


def test_a_reload_changes_adapters_without_loading_the_base_again(
    server, adapters, answers, folder
):
    def reload(**modules):
        write_config(folder, modules)
        return server.request("/v1/config/reload", b"")

    gated = {"messages": user("GATE"), "logprobs": True}
    trained = shutil.copytree(adapters["sql"], folder / "trained")
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(server.chat, model="poet", max_tokens=900, **gated)
        wait_until(lambda: server.metric("slots", state="busy"))
        assert reload(sql=adapters["sql"], new=trained).status in (200, 201)
        assert server.chat(model="poet").error(404)
        assert complete(server, "new") == (0, answers["sql"])
        (folder / "gate").touch()
        *through_the_reload, _ = held.result().json["choices"][0]["logprobs"]["content"]
    (folder / "gate").unlink()
    shutil.copy(adapters["poet"] / "adapter_model.safetensors", trained)
    assert server.request("/v1/config/reload", b"").status in (200, 201)
    assert complete(server, "new") == (0, answers["poet"])
    again = server.chat(model="new", max_tokens=len(through_the_reload), **gated)
    assert again.json["choices"][0]["logprobs"]["content"] == through_the_reload
    assert "the adapter bad: " in reload(bad=folder).error(412)["message"]
    assert complete(server, "sql") == (288, answers["sql"])
    assert server.log.count("Loading base") == 1


@pytest.mark.replicas
def test_replicas_serve_adapters_from_relative_paths(tiny, adapters, answers):
    flags = [
        "--replicas",
        2,
        "--served-model-name",
        "base",
        "--lora-modules",
        "sql=sql",
        "poet=poet",
    ]
    with Server(tiny, *flags, folder=adapters["sql"].parent, is_fresh=True) as server:
        for name in NAMES * 2:
            assert complete(server, name)[1] == answers[name]
