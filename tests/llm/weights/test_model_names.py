"""Which files a name stands for. Nothing here opens them, so they hold only their own names."""

import os
import shutil

import pytest

from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.model_name import ModelName
from pool.settings import ModelSettings
from pool.source import source_of
from tests.support.hub import REPO, go_offline, serving_hub

SPLITS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
EXTRAS = ["mmproj-F16.gguf", "M.imatrix.gguf", "imatrix_x.gguf", "._M-Q4_K.gguf", "README.md"]
MANY = [
    *("M-BF16.gguf", "M.f16.gguf", "M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf"),
    *("M-UD-Q4_K_XL.gguf", "M-Q4_0.gguf", "M-Q4_0_4_4.gguf", "m_iq4_xs_imatrix.GGUF"),
    *("M[1]-Q2_K.gguf", "Q6_K/weights.gguf", *SPLITS, *EXTRAS),
]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def chosen(quant, names):
    return ModelName(REPO, quant, None).gguf_among(names)


def refusal(model):
    with pytest.raises(LoadError) as raised:
        Checkpoint(str(model))
    return str(raised.value)


@pytest.fixture
def hub(tmp_path):
    with serving_hub(fill(tmp_path / "repo", MANY), tmp_path / "cache") as hub:
        yield hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        (None, ["M-Q4_K_M.gguf"]),
        ("q4_k", ["M-Q4_K.gguf"]),
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("Q4_0", ["M-Q4_0.gguf"]),
        ("F16", ["M.f16.gguf"]),
        ("bf16", ["M-BF16.gguf"]),
        ("IQ4_XS", ["m_iq4_xs_imatrix.GGUF"]),
        ("Q6_K", ["Q6_K/weights.gguf"]),
        ("Q8_0", SPLITS),
        ("m-q4_0_4_4.gguf", ["M-Q4_0_4_4.gguf"]),
    ],
)
def test_a_quant_picks_its_own_files(quant, files):
    assert chosen(quant, MANY) == files


@pytest.mark.parametrize(
    ("quant", "name"),
    [("F16", "M-BF16"), ("Q4_K", "M-Q4_K_M"), ("Q4_K", "M-UD-Q4_K_XL"), ("Q4_XS", "M-IQ4_XS")],
)
def test_a_quant_that_is_absent_is_not_taken_for_a_longer_one(quant, name):
    with pytest.raises(LoadError, match=f"has no {quant}; it has {name[2:]}, Q8_0$"):
        chosen(quant, [f"{name}.gguf", *SPLITS, *EXTRAS])


@pytest.mark.parametrize(
    "best_first", [["Q4_0", "BF16", "IQ1_S", "Q8_0"], ["Q8_0", "F16", "Q3_K_M"], ["Q3_K", "IQ2_M"]]
)
def test_a_repository_without_the_default_quant_gives_the_nearest(best_first):
    names = [f"M-{quant}.gguf" for quant in best_first]
    assert chosen(None, ["config.json", *names, *EXTRAS]) == names[:1]


@pytest.mark.parametrize(
    ("link", "files"),
    [
        (f"https://huggingface.co/{REPO}", ["M-Q4_K_M.gguf"]),
        (f"https://huggingface.co/{REPO}/tree/main", ["M-Q4_K_M.gguf"]),
        (f"hf.co/{REPO}:Q4_0", ["M-Q4_0.gguf"]),
        (f"https://huggingface.co/{REPO}/blob/main/M%5B1%5D-Q2_K.gguf", ["M[1]-Q2_K.gguf"]),
        (f"https://huggingface.co/{REPO}/resolve/main/{SPLITS[1]}?download=true", SPLITS),
    ],
)
def test_a_link_to_the_hub_names_its_model(hub, link, files):
    Checkpoint(link).fetch_weights()
    assert sorted(hub.downloads) == files


def test_what_names_no_model_is_told_apart(hub, tmp_path):
    link = f"https://huggingface.co/{REPO}/resolve/v1/M-Q4_0.gguf"
    assert refusal(link).startswith(f"{link} is neither a file nor a model's id")
    (tmp_path / "link.gguf").symlink_to("gone.gguf")
    assert refusal(tmp_path / "link.gguf").endswith("is a broken link to gone.gguf")
    folder = fill(tmp_path / "models", ["owner/repo/M-Q4_0.gguf"])
    assert refusal(folder).endswith("no GGUF file in it or one level down")


def test_models_that_share_a_quant_are_chosen_by_name():
    names = ["base-Q4_0.gguf", "chat-Q4_0.gguf", "chat-Q8_0.gguf"]
    with pytest.raises(LoadError, match=f"base-Q4_0, chat-Q4_0; choose one, as in {REPO}:base-Q4"):
        chosen("Q4_0", names)
    assert chosen("chat-Q4_0", names) == ["chat-Q4_0.gguf"]


def test_safetensors_come_first_unless_a_quant_is_named():
    names = ["config.json", "model.safetensors"]
    assert chosen(None, [*names, *MANY]) == []
    assert chosen("q8_0", [*names, *MANY]) == SPLITS
    with pytest.raises(LoadError, match="has no GGUF files"):
        chosen("q8_0", names)


@pytest.mark.parametrize(
    ("suffix", "files"), [("", ["M-Q4_K_M.gguf"]), (":q8_0", SPLITS), (":Q2_K", ["M[1]-Q2_K.gguf"])]
)
def test_only_the_chosen_files_are_downloaded_and_they_are_found_offline(hub, suffix, files):
    Checkpoint(REPO + suffix).fetch_weights()
    assert sorted(hub.downloads) == files
    Checkpoint(f"{REPO}:BF16").fetch_weights()
    go_offline()
    checkpoint = Checkpoint(REPO + suffix)
    checkpoint.fetch_weights()
    assert (checkpoint.folder / checkpoint.gguf_file).read_text() == files[0]


def test_offline_no_other_quant_stands_in_for_the_default(hub):
    Checkpoint(f"{REPO}:Q8_0").fetch_weights()
    go_offline()
    assert refusal(REPO).endswith("HF_HUB_OFFLINE is set; the cache has Q8_0")


def test_a_quant_is_found_offline_in_an_older_commit_than_another(hub):
    (first := Checkpoint(f"{REPO}:Q8_0")).fetch_weights()
    fill(hub.folder, ["LICENSE"])
    Checkpoint(f"{REPO}:F16").fetch_weights()
    go_offline()
    assert Checkpoint(f"{REPO}:Q8_0").commit == first.commit != Checkpoint(f"{REPO}:F16").commit


def test_the_fallback_refuses_gguf_before_it_is_downloaded(hub):
    with pytest.raises(LoadError, match="the transformers back end cannot read GGUF files"):
        RunnerLoader(EngineSettings(model=REPO, backend="transformers"), Device())
    assert not hub.downloads


def test_a_folder_with_one_model_needs_no_quant(tmp_path):
    checkpoint = Checkpoint(str(fill(tmp_path, [*SPLITS, *EXTRAS, "config.json"])))
    assert checkpoint.folder / checkpoint.gguf_file == tmp_path / SPLITS[0]
    fill(tmp_path, ["M-Q4_K_M.gguf"])
    assert f"Q4_K_M, Q8_0; choose one, as in {tmp_path}:Q4_K_M" in refusal(tmp_path)
    assert Checkpoint(f"{tmp_path}/:q4_k_m").gguf_file == "M-Q4_K_M.gguf"


def test_a_file_is_known_by_its_ending_or_its_first_bytes(tmp_path):
    fill(tmp_path, ["a:b.gguf", "notes.txt"])
    (tmp_path / "sha256-0a1b").write_bytes(b"GGUF")
    for name in ("a:b.gguf", "sha256-0a1b"):
        assert Checkpoint(str(tmp_path / name)).gguf_file == name
    assert "is a file, but not GGUF" in refusal(tmp_path / "notes.txt")
    assert "leave out :Q4_0" in refusal(f"{tmp_path}/a:b.gguf:Q4_0")


@pytest.mark.parametrize("model", [":Q8_0", "/Q8_0", f"/{SPLITS[0]}"])
def test_a_reload_notices_a_changed_split_and_no_other_quant(tmp_path, model):
    settings = ModelSettings(model=f"{fill(tmp_path, MANY)}{model}")
    before = source_of(settings)
    shutil.copy(tmp_path / "M-Q4_0.gguf", tmp_path / "M-Q5_0.gguf")
    assert source_of(settings) == before
    os.utime(tmp_path / SPLITS[1], (0, 0))
    assert source_of(settings) != before
