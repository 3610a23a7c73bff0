import json
import re
import shutil

import pytest

from llm.backends.device import Device
from llm.errors import LoadError
from llm.frontend.request import Chat, Message, Request, Sampling
from llm.loading import load_model
from llm.settings import EngineSettings
from tests.support.families import VARIANTS
from tests.support.hub import serving_hub
from tests.support.models import SMOL_VOCAB, edit_json, make_small


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("sharded"), **VARIANTS["sharded"])


@pytest.fixture
def hub(sharded, tmp_path):
    with serving_hub(shutil.copytree(sharded, tmp_path / "hub"), tmp_path / "cache") as hub:
        yield hub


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
        ({"intermediate_size": 92}, "config.json implies [92, 70]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_key_value_heads": 2}, "cannot share"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"intermediate_size": -1}, "intermediate_size is -1"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta is 0"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "uses 9 of 8 experts"),
        ({"model_type": "glm4_moe", "n_group": 5}, "128 experts cannot form 5 groups"),
    ],
)
def test_a_config_that_cannot_run_names_its_cause(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


def test_a_value_of_the_wrong_type_is_named_with_its_field(folder):
    edit_json(folder / "config.json", hidden_size="big")
    assert re.search("hidden_size.*'big'", refusal(folder))


def test_fewer_layers_than_the_weights_hold(tmp_path):
    edit_json(make_small(tmp_path, num_hidden_layers=30) / "config.json", num_hidden_layers=10)
    assert re.search(r"hold model\.layers\.10\..* and 177 more", refusal(tmp_path))


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"quantization_config": {"bits": 4}}, {}, "has no quant_method"),
        ({"quantization": {"bits": 4}}, {}, "MLX"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, {}, "'hqq'"),
        ({"model_type": "made_up"}, {}, "does not know the architecture 'made_up'"),
        ({"model_type": "t5"}, {}, "encoder-decoder"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, {}, "attention with an indexer"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, {"max_model_len": 65}, "limit is 64"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, {}, "scoring_func = 'softmax'"),
        ({"rms_norm_eps": -1.0}, {}, "rms_norm_eps is -1.0"),
        ({"model_type": "granite", "logits_scaling": 0}, {}, "logits_scaling is 0"),
        ({"model_type": "llama4_text", "attention_chunk_size": 0}, {}, "attention_chunk_size is 0"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "--"}, {}, "no attention and no"),
        ({"is_causal": False}, {}, "both directions"),
        ({"model_type": "distilbert"}, {}, "no class for generating text"),
        ({"model_type": "bloom"}, {}, "whose attention is built in"),
        ({"model_type": "olmo_hybrid"}, {}, "linear attention"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic"),
        ({"hidden_act": "relu"}, {"backend": "cpu"}, "the activation 'relu'"),
        ({"model_type": "nemotron_h", "sliding_window": 8}, {"backend": "cpu"}, "window = 8"),
        ({"model_type": "nemotron_h"}, {"backend": "hpu"}, "mamba2_scan, which the hpu"),
        ({}, {"max_model_len": 1025}, "limit is 1024"),
        # The index of the shards shows these.
        ({"num_hidden_layers": 1}, {}, "hold model.layers.1."),
        ({"num_hidden_layers": 3}, {}, "lack model.layers.2."),
    ],
)
def test_what_cannot_run_is_refused_before_any_weights_are_fetched(hub, changes, settings, cause):
    edit_json(hub.folder / "config.json", **changes)
    assert cause in refusal("someone/model", **settings)
    assert not hub.fetched_weights()


def test_an_unknown_algorithm_of_modelopt_is_refused_before_it_is_fetched(hub):
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8_SQ"}}')
    assert "'INT8_SQ'" in refusal("someone/model")
    assert not hub.fetched_weights()


def test_only_the_shards_in_the_index_are_fetched(hub):
    shards = {path.name for path in hub.folder.glob("*.safetensors")}
    (hub.folder / "consolidated.safetensors").touch()
    load("someone/model")
    assert len(shards) > 1
    assert hub.fetched_weights() == shards


def test_a_single_file_wins_over_a_stale_index(folder, sharded):
    shutil.copy(sharded / "model.safetensors.index.json", folder)
    assert load(folder).facts["Context"] == "1,024 tokens"


@pytest.mark.parametrize("generation_config", [None, {"temperature": 0.5}])
def test_an_end_token_that_is_only_in_the_text_config_ends_the_reply(tmp_path, generation_config):
    folder = make_small(tmp_path, **VARIANTS["qwen3_vl"], eos_token_id=77, vocab_size=SMOL_VOCAB)
    assert "eos_token_id" not in json.loads((folder / "config.json").read_text())
    (folder / "generation_config.json").unlink()
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    request = Request(prompts=(Chat((Message("user", "Hi"),)),))
    assert load(folder).jobs.prepare(request)[0].job.end_tokens == {2, 77}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    assert name.split(".")[0] in refusal(folder)
    (folder / name).unlink()
    assert name.split(".")[0] in refusal(folder)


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
        ("chatml", "there is no file chatml"),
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
