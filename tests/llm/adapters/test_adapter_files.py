"""Where adapters are found, and which are refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.step import OWN_ADAPTER
from llm.weights.lora.source import pinned_adapter
from tests.support.adapters import make_adapter
from tests.support.engine import Harness
from tests.support.families import VARIANTS
from tests.support.hub import REPO, go_offline, serving_hub
from tests.support.models import copy_tokenizer, edit_json, make_small
from tests.support.pooling import make_pooling_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters["plain"], tmp_path / "adapter")


def loader(model, adapter=None, **settings):
    modules = adapter and {"a": str(adapter)}
    settings = EngineSettings(model=str(model), lora_modules=modules, threads=1, **settings)
    return RunnerLoader(settings, Device())


def loaded(model, adapter=None):
    (each := loader(model, adapter, enforce_eager=True)).load(1)
    return each.adapters


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3' cannot be served; merge"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = 'pissa_niter_4'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"an_option_from_next_year": 1}, "an_option_from_next_year"),
        ({"r": 7}, "implies rank 7"),
        ({"r": 513}, "<= 512"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"lora_alpha": 1e99}, "scale"),
        ({"rank_pattern": {"(": 6}}, "bad pattern"),
        ({"use_dora": True}, "implies lora_A and lora_B and lora_magnitude_vector"),
    ],
)
def test_an_option_is_refused_by_name_before_any_weights_load(base, folder, changes, cause):
    edit_json(folder / CONFIG, **changes)
    with pytest.raises(LoadError, match=f"^the adapter a: .*{cause}"):
        loader(base, folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{QUERIES}.lora_A.weight": torch.ones(6, 72)}, "made for another model"),
        ({f"{QUERIES}.lora_A.weight": torch.full((6, 70), torch.nan)}, "not finite"),
        ({f"{QUERIES}.lora_B.weight": None}, "q_proj has lora_A, but"),
        ({f"{QUERIES}.lora_B.bias": torch.ones(70)}, "q_proj.lora_B.bias cannot"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(6, 300)}, "lora_embedding_A cannot"),
        ({"model.norm.weight": torch.ones(70)}, "the whole weights of norm"),
        ({"lm_head.weight": torch.ones(300, 70)}, "lm_head, which differ from the model's"),
        ({f"visual.qkv.lora_{x}.weight": torch.ones(6, 6) for x in "AB"}, "adapts visual.qkv"),
    ],
)
def test_a_tensor_is_refused_by_name(base, folder, changes, cause):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / WEIGHTS)
    with pytest.raises(LoadError, match=f"^the adapter a: .*{cause}"):
        loaded(base, folder)


def test_missing_and_broken_files_are_named(base, folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(LoadError, match=f"cannot read {WEIGHTS}"):
        loader(base, folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(LoadError, match="only safetensors load"):
        loader(base, folder)
    with pytest.raises(LoadError, match=f"is not a folder with PEFT's {CONFIG}"):
        loader(base, folder.parent)


def test_what_cannot_run_an_adapter_says_so(base, folder, tmp_path):
    with pytest.raises(LoadError, match="transformers back end, which has no LoRA"):
        loader(base, folder, backend="transformers")
    make_pooling_model(tmp_path / "embedder", mode="mean")
    with pytest.raises(LoadError, match="only a model that generates text"):
        loader(tmp_path / "embedder", folder)
    latent = make_small(tmp_path / "latent", **VARIANTS["deepseek_v2"])
    with pytest.raises(LoadError, match=r"adapts layers\.0\.self_attn\.kv_b_proj"):
        loader(latent, make_adapter(latent, tmp_path / "a", target_modules=["kv_b_proj"]))


def test_files_that_change_during_a_load_are_refused(base, folder):
    checked = loader(base, folder)
    edit_json(folder / CONFIG, lora_alpha=3)
    with pytest.raises(LoadError, match="changed while it was loading"):
        checked.load(1)


def test_the_digest_follows_the_content_and_not_its_place_or_spelling(base, adapters, folder):
    digest = loaded(base, adapters["plain"])["a"].digest
    text = (folder / CONFIG).read_text()
    edit_json(folder / CONFIG, lora_alpha=3)
    assert loaded(base, folder)["a"].digest != digest
    (folder / CONFIG).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert loaded(base, folder)["a"].digest == digest


def test_an_adapter_on_the_hub_loads_offline_too_and_in_place_of_its_base(base, folder, tmp_path):
    with serving_hub(folder, tmp_path / "cache") as hub:
        digest = loaded(base, REPO)["a"].digest
        assert hub.fetched_weights() == {WEIGHTS}
        go_offline()
        assert loaded(base, REPO)["a"].digest == digest
        assert loaded(REPO).keys() == {OWN_ADAPTER}


def test_an_adapter_that_is_pinned_keeps_its_commit(base, folder, tmp_path):
    with serving_hub(folder, tmp_path / "cache") as hub:
        pinned, digest = pinned_adapter(REPO), loaded(base, REPO)["a"].digest
        assert pinned == f"{REPO}@{hub.commit()}"
        edit_json(folder / CONFIG, lora_alpha=1)
        assert loaded(base, REPO)["a"].digest != digest
        assert loaded(base, pinned)["a"].digest == digest
        assert pinned_adapter(pinned) == pinned
        with pytest.raises(LoadError, match="has no branch, tag or commit 'v9'"):
            loader(base, f"{REPO}@v9")


def test_an_adapter_may_bring_a_chat_template_without_a_tokenizer(folder):
    (folder / "chat_template.jinja").write_text(own := "Mine: {{ messages[0].content }}")
    assert Harness(folder, slots=1, max_model_len=64).model.jobs.encoder.template.source == own


def test_an_adapters_chat_template_counts_only_in_place_of_its_base(base, folder):
    copy_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="its own")
    assert loader(folder).tokenizer.chat_template == "its own"
    assert loader(base, folder).tokenizer.chat_template != "its own"


@pytest.mark.parametrize(("name", "cause"), [(None, "names no base"), ("/no/such", "the base of")])
def test_an_adapter_whose_base_is_unknown_says_what_to_do(folder, name, cause):
    edit_json(folder / CONFIG, base_model_name_or_path=name)
    with pytest.raises(LoadError, match=f"{cause}.*--lora-modules"):
        loader(folder)


def test_adapters_count_among_the_weights_in_the_ledger(base, adapters, monkeypatch):
    alone = loader(base).reserve(1).account.need.weights
    parameters = sum(x.numel() for x in load_file(f"{adapters['plain']}/{WEIGHTS}").values())
    assert loader(base, adapters["plain"]).reserve(1).account.need.weights == alone + 2 * parameters
    model = Harness(base, lora_modules={"a": adapters["plain"]}, threads=1).model
    model.use_adapters(model.load_adapters(adapters))
    held = sum(adapter.weights.nbytes for adapter in model.jobs.adapters.values())
    assert model.account.need.weights == alone + held
    monkeypatch.setattr(Device, "free_memory", lambda _: 1000)
    assert model.load_adapters(adapters) == model.jobs.adapters
    with pytest.raises(LoadError, match="the new adapters need"):
        model.load_adapters({"another": adapters["plain"]})
