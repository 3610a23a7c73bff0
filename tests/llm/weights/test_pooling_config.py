"""What the files of sentence-transformers say, in their older forms and in today's."""

import pytest

from llm.errors import LoadError
from llm.models.config import read_config
from llm.weights.checkpoint import Checkpoint
from llm.weights.pooling_config import PoolingConfig
from tests.support.pooling import write_json, write_modules

CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
IDENTITY = "torch.nn.modules.linear.Identity"
MODEL_FILE = "config_sentence_transformers.json"


def read(folder, **config):
    write_json(folder / "config.json", {"model_type": "bert"} | config)
    return read_config(Checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_lasttoken": True, "include_prompt": True}, "lasttoken"),
        ({"pooling_mode_max_tokens": True, "include_prompt": False}, "max"),
        ({"pooling_mode": ["mean"]}, "mean"),
        ({"pooling_mode": "cls", "pooling_mode_mean_tokens": True}, "cls"),
    ],
)
def test_pooling_modes(given, mode, tmp_path):
    write_modules(tmp_path, given)
    assert read(tmp_path).pooling == PoolingConfig(task="embed", mode=mode, has_activation=False)


def test_the_models_own_defaults(tmp_path):
    write_modules(tmp_path, {}, "Normalize")
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 10**30})
    assert read(tmp_path).default_context == 512
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 384})
    assert read(tmp_path).default_context == 384
    saved_on_windows = '\ufeff{\r\n"max_seq_length": 128,\r\n"do_lower_case": true}\r\n'
    (tmp_path / "sentence_bert_config.json").write_text(saved_on_windows)
    prompts = {"prompts": {"query": "Q: ", "document": ""}, "default_prompt_name": "query"}
    write_json(tmp_path / MODEL_FILE, prompts | {"truncate_dim": 64})
    config = read(tmp_path)
    assert (config.default_context, config.longest_context) == (128, 512)
    assert config.pooling == PoolingConfig(
        task="embed",
        mode="mean",
        has_activation=True,
        dimensions=64,
        max_tokens=128,
        prefix="Q: ",
        lowers_case=True,
    )


def test_a_cross_encoder_has_a_sigmoid_unless_a_file_says_otherwise(tmp_path):
    assert read(tmp_path, **CLASSIFIER).pooling == PoolingConfig(task="score", has_activation=True)
    for stated in (
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": IDENTITY}},
    ):
        assert not read(tmp_path, **CLASSIFIER, **stated).pooling.has_activation
    write_json(tmp_path / MODEL_FILE, {"activation_fn": IDENTITY})
    assert not read(tmp_path, **CLASSIFIER).pooling.has_activation
    write_json(tmp_path / MODEL_FILE, {"activation_fn": "torch.nn.Tanh"})
    with pytest.raises(LoadError, match=r"activation torch\.nn\.Tanh"):
        read(tmp_path, **CLASSIFIER)


def test_a_decoder_whose_modules_do_not_pool_generates(tmp_path):
    write_json(tmp_path / "modules.json", [{"type": "a.Transformer"}, {"type": "a.LogitScore"}])
    assert read(tmp_path, model_type="qwen3").pooling is None


@pytest.mark.parametrize(
    ("pooling", "further", "cause"),
    [
        ({}, ["Dense", "Normalize"], "lists Transformer, Pooling, Dense, Normalize"),
        ({"pooling_mode_weightedmean_tokens": True}, [], "weightedmean_tokens pooling"),
        ({"pooling_mode": ["cls", "mean"]}, [], "cls and mean pooling"),
        ({"include_prompt": False}, [], "leaves the default prompt out"),
        ([], [], "cannot read 1_Pooling/config.json"),
    ],
)
def test_what_is_not_built_is_refused_by_name(pooling, further, cause, tmp_path):
    write_modules(tmp_path, pooling, *further)
    write_json(tmp_path / MODEL_FILE, {"prompts": {"a": "A: "}, "default_prompt_name": "a"})
    with pytest.raises(LoadError, match=cause):
        read(tmp_path)
