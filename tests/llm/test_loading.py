import json
import shutil

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from llm.backends.device import Device
from llm.errors import LoadError
from llm.frontend.request import Chat, Message, Request, Sampling
from llm.loading import load_model
from llm.settings import EngineSettings
from tests.support.models import edit_json


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def load(model, **settings):
    return load_model(EngineSettings(model=str(model), **settings), Device(), slot_count=1)


def refusal(model, **settings):
    with pytest.raises(LoadError) as raised:
        load(model, **settings)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "made_up"}, "does not know the architecture 'made_up'"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"intermediate_size": 92}, "config.json implies [92, 70]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_key_value_heads": 2}, "cannot share"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 10}, "Mamba"),
    ],
)
def test_a_config_that_cannot_run_names_its_cause(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    assert name.split(".")[0] in refusal(folder)
    (folder / name).unlink()
    assert name.split(".")[0] in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "cause"), [(GatedRepoError, "is gated"), (RepositoryNotFoundError, "neither a folder")]
)
def test_the_hubs_refusals(kind, cause, monkeypatch):
    def refuse(*_, **__):
        raise kind("no", response=httpx2.Response(401, request=httpx2.Request("GET", "/")))

    monkeypatch.setattr("llm.weights.checkpoint.hf_hub_download", refuse)
    assert cause in refusal("someone/model")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "cuda", "device": "cpu"}, "does not run on the device cpu"),
        ({"enforce_eager": True, "graph_memory_bytes": 5}, "cannot go with enforce-eager"),
        ({"backend": "hpu", "quantization": "int4"}, "quantization applies"),
        ({"backend": "hpu", "graph_memory_bytes": 1000}, "graph-memory-bytes applies"),
        ({"backend": "transformers", "max_graph_capture_tokens": 0}, "max-graph-capture-tokens"),
        ({"dtype": "float32"}, "--backend torch"),
        ({"backend": "torch", "quantization": "int8"}, "quantization applies"),
        ({"backend": "torch", "instruction_set": "portable"}, "cpu back end only"),
    ],
)
def test_settings_that_a_back_end_lacks(tiny, settings, cause):
    assert cause in refusal(tiny, **settings)


def test_the_generation_config_gives_defaults_and_end_tokens(folder):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": None, "eos_token_id": [5, 6]}
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    jobs, prompts = load(folder).jobs, (Chat((Message("user", "Hi"),)),)
    job = jobs.prepare(Request(prompts=prompts))[0].job
    assert (job.temperature, job.top_p, job.top_k, job.min_p) == (0.6, 0.9, 20, 0)
    assert job.end_tokens == {2, 5, 6}
    job = jobs.prepare(Request(prompts=prompts, sampling=Sampling(top_p=1, top_k=-1)))[0].job
    assert (job.temperature, job.top_p, job.top_k) == (0.6, 1, jobs.vocabulary.size)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("absent.jinja", "absent.jinja"),
        ("{% if", "line 1"),
        ("User: {prompt}", "drops"),
        ('{"chat_template": "{{ messages }}"}', "JSON"),
        (__file__ + "/x", "cannot read"),
    ],
)
def test_a_chat_template_that_cannot_work(tiny, template, cause):
    assert cause in refusal(tiny, chat_template=template)


def test_a_template_file_as_windows_saves_it(tiny, tmp_path):
    def prompt(content):
        (tmp_path / "chat.jinja").write_bytes(content)
        jobs = load(tiny, chat_template=str(tmp_path / "chat.jinja")).jobs
        request = Request(prompts=(Chat((Message("user", "Hi"),)),), echo=True)
        return jobs.prepare(request)[0].job.echo

    assert prompt(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}\r\n") == "Q:\nHi"


@pytest.mark.parametrize("factory", [lambda prompt, generated, logits: None, lambda tokenizer: 1])
def test_a_hook_that_is_no_factory(tiny, factory):
    with pytest.raises(LoadError, match="factory"):
        load_model(EngineSettings(model=str(tiny)), Device(), 1, factory)
