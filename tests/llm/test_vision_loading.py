"""When a tower loads, when its model serves text without it, and when the load fails."""

import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from llm import vision_loading
from llm.backends import prompt_cache
from llm.backends.device import Device
from llm.errors import LoadError, RequestError
from llm.memory.ledger import Ledger
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.engine import Harness, prompt_cache_key
from tests.support.memory import set_free_memory
from tests.support.models import edit_json
from tests.support.vision import job_for, make_vision_checkpoint, picture

pytestmark = pytest.mark.cpu_backend

SMALL = {"max_model_len": 256, "threads": 1, "enforce_eager": True}
TOWER = ("model.vision_model.", "model.connector.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    wide = {"hidden_size": 128, "intermediate_size": 256}
    return make_vision_checkpoint(tmp_path_factory.mktemp("vision"), "idefics3", tower=wide)


def loader_of(folder, ledger=None, **settings):
    settings = EngineSettings(model=str(folder), **SMALL | settings)
    return RunnerLoader(settings, Device(), ledger=ledger)


@pytest.fixture(scope="module")
def needs(folder):
    """Without the tower, and with it."""
    return [loader_of(folder, language_model_only=x).reserve(1).account.need for x in (True, False)]


def assert_serves_text(folder, needs, reason, **settings):
    with Harness(folder, slots=1, **SMALL | settings) as harness:
        assert len(harness.run(job_for(harness, "Hi"))[0].tokens) == 4
        with pytest.raises(RequestError, match=f"tower is not loaded: .*{reason}"):
            job_for(harness, picture())
    assert harness.model.account.need.weights == needs[0].weights


def test_the_estimate_counts_the_tower(folder, needs):
    tensors = load_file(folder / "model.safetensors")
    values = sum(each.numel() for name, each in tensors.items() if name.startswith(TOWER))
    assert needs[1].weights - needs[0].weights == pytest.approx(2 * values, rel=0.15)


def test_the_tower_can_be_turned_off(folder, needs, caplog):
    assert_serves_text(folder, needs, "language-model-only", language_model_only=True)
    assert "serves text only" not in caplog.text


def test_a_model_that_fits_only_without_its_tower_serves_text(folder, needs, monkeypatch):
    set_free_memory(monkeypatch, needs[1].least - 1)
    assert_serves_text(folder, needs, "do not fit in memory")


def test_a_reload_fails_if_only_the_old_model_keeps_the_tower_out(folder, needs, monkeypatch):
    old = loader_of(folder, ledger := Ledger()).reserve(1).account
    set_free_memory(monkeypatch, needs[1].weights - 1)
    monkeypatch.setattr(type(old), "held", needs[1].least)
    with pytest.raises(LoadError, match="a restart would also free"), ledger.replacing([old]):
        loader_of(folder, ledger).reserve(1)


def test_a_checkpoint_that_was_stripped_of_its_tower_serves_text(folder, needs, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    save_file({n: x for n, x in load_file(path).items() if not n.startswith(TOWER)}, path)
    assert_serves_text(path.parent, needs, "the weights lack")


def test_a_processor_with_odd_settings_serves_text(folder, needs, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "preprocessor_config.json", image_mean=[1, 2])
    assert_serves_text(copy, needs, "settings are not valid")


def test_the_prompt_caches_key_holds_all_that_turns_a_file_into_tiles(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    first = prompt_cache_key(folder, tmp_path / "cache")
    assert prompt_cache_key(copy, tmp_path / "cache") == first
    edit_json(copy / "preprocessor_config.json", resample=0)
    assert prompt_cache_key(copy, tmp_path / "cache") != first
    real = prompt_cache.version
    with mock.patch.object(prompt_cache, "version", lambda x: "1" if x == "pillow" else real(x)):
        assert prompt_cache_key(folder, tmp_path / "cache") != first


def test_a_lack_of_memory_while_the_tower_loads_fails_the_load(folder):
    with (
        mock.patch.object(vision_loading, "read_weights", side_effect=MemoryError),
        pytest.raises(LoadError, match="cannot hold the vision tower"),
    ):
        Harness(folder, slots=1, **SMALL)
