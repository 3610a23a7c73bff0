"""A GGUF model wherever else a model is named."""

import pytest

from llm.backends.cpu.sampler import Sampler
from llm.backends.device import Device
from llm.check.report import check_model
from llm.errors import LoadError, UnsupportedError
from llm.loading import load_model
from llm.settings import EngineSettings
from tests.support.gguf_models import convert, make_gguf, write_model
from tests.support.hub import REPO, go_offline, serving_hub


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", vocab_size=1000)


def load(model, **settings):
    return load_model(EngineSettings(model=str(model), **settings), Device(), slot_count=1)


def check(file, monkeypatch, **settings):
    monkeypatch.setattr("llm.check.report._speed", lambda *_: [])
    findings = check_model(EngineSettings(model=str(file), device="cpu", **settings))
    return {each.subject: each for each in findings}


def test_splits_in_a_subfolder_of_the_hub_load_offline_too(file, tmp_path):
    (folder := tmp_path / "repo/Q8_0").mkdir(parents=True)
    write_model(folder / "m.gguf", *convert(file.with_suffix("")), "Q8_0", split_max_tensors=12)
    with serving_hub(folder.parent, tmp_path / "cache"):
        assert load(f"{REPO}:q8_0").facts["File"] == "Q8_0/m-00001-of-00002.gguf"
        go_offline()
        assert "Q8_0" in load(REPO).facts["Back end"]


def test_what_the_kernels_lack_is_not_passed_on_to_the_fallback(file, monkeypatch):
    def describe(config):
        raise UnsupportedError("this feature")

    monkeypatch.setattr("llm.runner_loading.describe_network", describe)
    with pytest.raises(LoadError, match=r"do not support this feature, and .* cannot read GGUF"):
        load(file)


@pytest.mark.parametrize(("quantization", "warns"), [("int4", True), ("int8", False)])
def test_quantization_says_which_integers_it_leaves_wider(file, caplog, quantization, warns):
    assert "Q8_0 weights" in load(file, quantization=quantization).facts["Back end"]
    assert ("Q8_0 weights stay as they are" in caplog.text) == warns


def test_the_check_compares_with_the_torch_back_end(file, monkeypatch):
    findings = check(file, monkeypatch)
    assert "the torch back end" in findings["Reference"].text
    assert findings["Accuracy"].passed is True


@pytest.mark.slow
def test_the_check_notices_wrong_logits(file, monkeypatch):
    read = Sampler._read
    monkeypatch.setattr(Sampler, "_read", lambda *given: read(*given) * 1.5)
    assert check(file, monkeypatch)["Accuracy"].passed is False


@pytest.mark.slow
def test_the_check_does_not_compare_the_reference_with_itself(file, monkeypatch):
    assert check(file, monkeypatch, backend="torch", dtype="float32")["Accuracy"].passed is None


def test_the_prompt_cache_tells_quants_apart_but_not_copies(file, tmp_path):
    def fingerprint(name, tensor_type):
        path = write_model(tmp_path / name, *convert(file.with_suffix("")), tensor_type)
        model = load(path, prompt_cache_dir=str(tmp_path / "prompts"))
        return model.engine.core.cache.disk._storage.fingerprint

    first = fingerprint("a.gguf", "Q8_0")
    assert fingerprint("b.gguf", "Q8_0") == first != fingerprint("a.gguf", "Q4_0")
