import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm.backends.device import Device
from llm.errors import LoadError
from llm.frontend.text.prompt import ChatEncoder
from llm.loading import load_model
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from tests.support.hub import REPO, go_offline, serving_hub
from tests.support.models import edit_json
from tests.support.server import wait_until
from tests.support.small_vocabulary import make_small_checkpoint
from tests.support.templates import QWEN

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_small_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def hub(original, tmp_path):
    with serving_hub(shutil.copytree(original, tmp_path / "repo"), tmp_path / "cache") as hub:
        yield hub


def fetch(revision=None, model=REPO):
    checkpoint = Checkpoint(model, revision)
    checkpoint.fetch_weights()
    return checkpoint


def refusal(revision=None, model=REPO):
    with pytest.raises(LoadError) as raised:
        fetch(revision, model)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def push(hub):
    """Changes the config and the weights."""
    edit_json(hub.folder / "config.json", max_position_embeddings=512)
    data = bytearray((hub.folder / WEIGHTS).read_bytes())
    data[-2] ^= 1
    (hub.folder / WEIGHTS).write_bytes(data)
    return hub.commit()


def test_a_revision_keeps_its_commit_through_a_push(hub, caplog):
    caplog.set_level("INFO", "llm")
    old = hub.tags["refs/pr/1"] = hub.commit()
    new = push(hub)
    assert [fetch(each).commit for each in (None, old, "refs/pr/1")] == [new, old, old]
    assert f"{REPO} is at commit {new}" in caplog.text
    go_offline()
    assert [fetch(each).commit for each in (None, old, "refs/pr/1")] == [new, old, old]
    facts = load_model(EngineSettings(model=REPO, revision=old), Device(), 1).facts
    assert (facts["Commit"], facts["Context"]) == (old, "1,024 tokens")


def test_a_push_after_the_config_was_read_changes_nothing(hub):
    weights, checkpoint = (hub.folder / WEIGHTS).read_bytes(), Checkpoint(REPO)
    push(hub)
    checkpoint.fetch_weights()
    assert (checkpoint.folder / WEIGHTS).read_bytes() == weights


def test_a_model_that_drafts_for_itself_does_so_at_its_own_commit(hub):
    old = hub.commit()
    push(hub)
    loader = RunnerLoader(EngineSettings(model=REPO, revision=old), Device())
    assert loader.draft_loader(REPO, loader.checkpoint.tokenizer()).checkpoint.commit == old


def test_a_revision_that_is_absent_or_has_no_meaning(hub):
    fetch()
    assert refusal("v9") == f"{REPO} has no branch, tag or commit 'v9'"
    assert "is a local path" in refusal("main", str(hub.folder))


@pytest.mark.parametrize("moved_by_another_program", [False, True])
def test_the_old_commit_serves_until_a_push_can_be_downloaded(
    hub, caplog, moved_by_another_program
):
    old, new = fetch().commit, push(hub)
    if moved_by_another_program:
        snapshot_download(REPO, allow_patterns="*.json")
    hub.refusals["safetensors"] = 403, {}
    checkpoint = fetch()
    assert (checkpoint.commit, checkpoint.config()["max_position_embeddings"]) == (old, 1024)
    assert f"Using the cached commit {old}: cannot download {REPO}" in caplog.text
    assert "403" in refusal(new)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert fetch().commit == old
    hub.refusals.clear()
    assert fetch().commit == new


def test_another_branch_never_stands_in_for_main(hub):
    hub.tags["old"] = hub.commit()
    fetch("old")
    go_offline()
    assert "HF_HUB_OFFLINE is set" in refusal()


def test_offline_a_commit_that_main_does_not_name_gets_a_warning(hub, caplog):
    commit = fetch(hub.commit()).commit
    go_offline()
    assert fetch().commit == commit
    assert f"Using the cached commit {commit}" in caplog.text


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_cached_model_starts_whatever_the_hub_answers(hub, status):
    commit = fetch().commit
    hub.refusals["."] = status, {}
    assert fetch().commit == commit


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_cache_that_transformers_filled_starts_offline(hub, is_listed):
    (hub.folder / "trainer_state.json").write_text("{}")
    AutoModelForCausalLM.from_pretrained(REPO)
    AutoTokenizer.from_pretrained(REPO)
    if is_listed:
        snapshot_download(REPO, allow_patterns="config.json")
    else:
        shutil.rmtree(hub.cache / "models--someone--model/trees", ignore_errors=True)
    assert "trainer_state.json" not in hub.downloads
    go_offline()
    assert load_model(EngineSettings(model=REPO), Device(), 1).facts["Commit"] == hub.commit()


def test_a_cache_without_the_sampling_defaults_is_not_served_with_others(hub):
    (fetch().folder / "generation_config.json").unlink()
    go_offline()
    assert "HF_HUB_OFFLINE is set" in refusal()


@pytest.mark.parametrize("where", ["/revision/", "/tree/", "config.json", WEIGHTS])
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {"X-Error-Message": "No such scope"}, "403 Forbidden (No such scope); check that HF"),
        (429, {"RateLimit": '"api";r=0;t=200'}, "Too Many Requests; try again in 200 seconds"),
        (429, {"Retry-After": 90}, "try again in 90 seconds"),
        (401, {"X-Error-Code": "GatedRepo"}, "is gated"),
    ],
)
def test_a_refusal_is_named_without_waiting(hub, monkeypatch, where, status, headers, cause):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail(f"waited {seconds} s"))
    hub.refusals[where] = status, headers
    assert cause in refusal()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("someone/else", "someone/else is neither a folder nor a model"),
        ("./absent.gguf", "./absent.gguf is neither a file nor a model"),
        ("~nobody-at-all/model", "is neither a folder"),
        ("x" * 5000, "is neither a folder"),
    ],
    ids=["repo", "file", "user", "long"],
)
def test_a_name_that_is_nowhere(hub, model, cause):
    assert cause in refusal(model=model)


def test_tools_get_the_template_that_is_meant_for_them(hub):
    (hub.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text(QWEN)
    (hub.folder / "onnx").mkdir()
    (hub.folder / "onnx/config.json").write_text("{}")
    encoder = ChatEncoder(Checkpoint(REPO).tokenizer())
    assert not encoder.template.shows_tools
    assert encoder.tool_template.shows_tools
    assert "onnx/config.json" not in hub.downloads


def test_a_single_file_on_the_hub_wins_over_a_stale_index(hub):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    load_model(EngineSettings(model=REPO), Device(), 1)
    assert hub.fetched_weights() == {WEIGHTS}


def test_a_partial_file_is_removed_unless_its_download_goes_on(hub):
    def partial_files():
        return list(hub.cache.glob("*/blobs/*.incomplete"))

    hub.may_send_weights.clear()
    with ThreadPoolExecutor() as pool:
        try:
            download = pool.submit(fetch)
            wait_until(hub.fetched_weights)
            [live] = partial_files()
            live.with_name(f"{'0' * 40}.1234abcd.incomplete").write_bytes(b"half")
            Checkpoint(REPO)
            assert partial_files() == [live]
        finally:
            hub.may_send_weights.set()
    assert download.result().tensor_names()
    assert not partial_files()


def test_a_mistyped_file_is_called_missing_whatever_the_hub_answers(hub):
    hub.refusals["typo"] = 403, {}
    assert refusal(model="typo.gguf").startswith("there is no such file, and cannot download")
