"""A GGUF model with its mmproj file, against the checkpoint that both were converted from.

Set LLAMA_CPP to a folder with llama.cpp's source, and its own converter writes every family.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from app.cli.commands import build_parser
from app.ovms import export
from llm.backends.device import Device
from llm.errors import LoadError, RequestError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.weights.gguf.source import GgufSource
from llm.weights.gguf_names import projector_for
from llm.weights.tokenizer import load_tokenizer
from pool.settings import ModelSettings
from pool.source import source_of
from tests.support.engine import Harness, prompt_cache_key
from tests.support.gguf_models import convert, write_model
from tests.support.hub import REPO, go_offline, serving_hub
from tests.support.models import SMOL_VOCAB, copy_tokenizer
from tests.support.vision import FAMILIES, job_for, make_vision_checkpoint, picture

LLAMA_CPP = os.environ.get("LLAMA_CPP")
EXACTLY = {"backend": "torch", "dtype": "float32", "slots": 1}


def answer(model):
    with Harness(model, **EXACTLY) as harness:
        job = job_for(harness, "Look: ", picture(90, 50), "What is it?")
        return job.prompt.tolist(), harness.run(job)[0].logits


def assert_same_answer(converted, original):
    (prompt, logits), (expected_prompt, expected) = answer(converted), answer(original)
    assert prompt == expected_prompt
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("M-Q4_K_M.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"], 1),
        ("g-3-4b-Q8_0.gguf", ["mmproj-model-f16.gguf", "mmproj-G-3-4B-Q8_0.gguf"], 1),
        ("Q8_0/M-Q8_0-00001-of-00002.gguf", ["M.MMPROJ-bf16.GGUF"], 0),
        ("g-3-4b-Q8_0.gguf", ["mmproj-g-3-12b-f16.gguf", "._mmproj.gguf", "x/mmproj.gguf"], None),
    ],
)
def test_a_model_takes_its_own_projector(model, names, expected):
    assert projector_for(model, [model, *names]) == (None if expected is None else names[expected])


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    """The checkpoint, the metadata and tensors of its text model, and those of its projector."""
    original = make_vision_checkpoint(tmp_path_factory.mktemp("original"), "idefics3")
    text, tensors = tmp_path_factory.mktemp("text"), load_file(original / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    tower = {
        names.get_name(name, (".weight", ".bias")): tensors.pop(name).float()
        for name in list(tensors)
        if name.startswith(("model.vision_model.", "model.connector."))
    }
    save_file(
        {n.replace("text_model.", ""): x for n, x in tensors.items()}, text / "model.safetensors"
    )
    config = json.loads((original / "config.json").read_text())["text_config"]
    (text / "config.json").write_text(json.dumps(config))
    copy_tokenizer(text)
    metadata, converted = convert(text)
    metadata["tokenizer.ggml.tokens"][SMOL_VOCAB:] = FAMILIES["idefics3"]["tokens"]
    metadata["tokenizer.ggml.token_type"][SMOL_VOCAB:] = [int(gguf.TokenType.CONTROL)] * 3
    metadata["tokenizer.chat_template"] = (original / "chat_template.jinja").read_text()
    keys = {
        "projection_dim": config["hidden_size"],
        "image_size": 24,
        "preproc_image_size": 48,
        "patch_size": 4,
        "embedding_length": 40,
        "block_count": 2,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": 2,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.2],
    }
    clip = {"general.architecture": "clip", "clip.projector_type": "idefics3"}
    clip |= {f"clip.vision.{key}": value for key, value in keys.items()}
    return original, (metadata, converted), (clip, tower)


@pytest.mark.parametrize("is_old", [False, True], ids=["new names", "swapped names"])
def test_a_projector_beside_the_model_gives_the_originals_logits(idefics3, tmp_path, is_old):
    original, text, (clip, tower) = idefics3
    if is_old:
        swapped = ((n.replace("_up", "_X").replace("_down", "_up"), x) for n, x in tower.items())
        tower = {name.replace("_X", "_down"): tensor for name, tensor in swapped}
    write_model(tmp_path / "mmproj-F32.gguf", clip, tower)
    assert_same_answer(write_model(tmp_path / "M-F32.gguf", *text), original)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"clip.projector_type": "llama4"}, "does not support the projector type 'llama4'"),
        ({"clip.vision.projection_dim": 64}, "belongs to a model of another width"),
    ],
)
def test_with_an_unfit_projector_the_model_serves_text(idefics3, tmp_path, changes, words):
    _, text, (clip, tower) = idefics3
    write_model(tmp_path / "mmproj-F32.gguf", clip | changes, tower)
    with Harness(write_model(tmp_path / "M-F32.gguf", *text), **EXACTLY) as harness:
        assert len(harness.run(job_for(harness, "Hi"))[0].tokens) == 4
        with pytest.raises(RequestError, match=words):
            job_for(harness, picture())


MODEL, PROJECTOR = "M-F32.gguf", "mmproj-F32.gguf"


@pytest.fixture
def hub(idefics3, tmp_path):
    _, text, projector = idefics3
    (folder := tmp_path / "repo").mkdir()
    write_model(folder / MODEL, *text)
    write_model(folder / PROJECTOR, *projector)
    with serving_hub(folder, tmp_path / "cache") as hub:
        yield hub


def reserved(**settings):
    loader = RunnerLoader(EngineSettings(model=REPO, **settings), Device())
    loader.reserve(1)
    return loader.vision


def test_only_a_projector_that_will_be_used_is_downloaded(idefics3, hub):
    original, _, (clip, tower) = idefics3
    reserved(language_model_only=True)
    write_model(hub.folder / PROJECTOR, clip | {"clip.projector_type": "llama4"}, tower)
    assert "'llama4'" in reserved().why_text_only
    assert hub.fetched_weights() == {MODEL}
    write_model(hub.folder / PROJECTOR, clip, tower)
    assert_same_answer(REPO, original)


def test_a_failed_download_fails_the_load_unless_the_model_has_served_text(hub):
    hub.refusals["mmproj"] = 403, {}
    with pytest.raises(LoadError, match=r"403.*--language-model-only does without mmproj"):
        reserved()
    assert "403" in reserved().why_text_only
    go_offline()
    assert "HF_HUB_OFFLINE" in reserved().why_text_only


def test_a_new_commit_whose_projector_cannot_be_had_is_passed_over(idefics3, hub):
    assert (first := reserved().projector)
    clip, tower = idefics3[2]
    write_model(hub.folder / PROJECTOR, clip | {"general.name": "new"}, tower)
    hub.refusals["mmproj"] = 403, {}
    assert [reserved().projector for _ in range(2)] == [first, first]


@pytest.mark.cpu_backend
def test_the_prompt_caches_key_holds_the_projector_from_the_first_start(idefics3, hub, tmp_path):
    first = prompt_cache_key(REPO, tmp_path / "prompts")
    assert prompt_cache_key(REPO, tmp_path / "prompts") == first
    clip, tower = idefics3[2]
    write_model(hub.folder / PROJECTOR, clip, {name: -each for name, each in tower.items()})
    assert prompt_cache_key(REPO, tmp_path / "prompts") != first


def test_an_export_brings_the_projector(hub, tmp_path):
    export.run(build_parser().parse_args(["export", REPO, "--output", str(tmp_path / "out")]))
    assert {path.name for path in (tmp_path / "out").rglob("*.gguf")} == {MODEL, PROJECTOR}


def test_a_changed_projector_is_a_reason_to_reload(tmp_path):
    (tmp_path / MODEL).touch()
    sources = [source_of(settings := ModelSettings(model=str(tmp_path / MODEL)))]
    (tmp_path / PROJECTOR).touch()
    sources.append(source_of(settings))
    os.utime(tmp_path / PROJECTOR, (1, 1))
    assert sources[0] != sources[1] != source_of(settings)


_QWEN = {
    "tower": {"patch_size": 16},
    "settings": {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}},
}
_GEMMA_4 = {"settings": {"max_soft_tokens": 280}, "pad_token_id": 2}
# A file does not state these, or the converter needs them. So they get values like those of the
# published models.
PUBLISHED = {
    "idefics3": {"architectures": ["LlamaForCausalLM"]},
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "settings": {"image_seq_length": 49}},
    "mistral3": {"tower": {"num_hidden_layers": 3}},
    "gemma4": _GEMMA_4,
    "gemma4_small": _GEMMA_4,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, lines = tmp_path_factory.mktemp("converted"), []
    for name, changes in PUBLISHED.items():
        original = make_vision_checkpoint(root / name / "original", name, **changes)
        if name == "gemma3":  # The converter knows the published names.
            tensors = load_file(path := original / "model.safetensors")
            old = "vision_tower.vision_model."
            save_file({n.replace("vision_tower.", old): x for n, x in tensors.items()}, path)
        common = [str(original), "--no-lazy", "--outtype", "f32", "--outfile"]
        text_only = ["--no-mtp"] if name == "qwen3_5" else []
        lines.append(json.dumps([*common, str(root / name / "M.gguf"), *text_only]))
        lines.append(json.dumps([*common, str(root / name / "mmproj-M.gguf"), "--mmproj"]))
    script = Path(__file__).parents[2] / "support" / "run_converter.py"
    command = [sys.executable, "-P", script, LLAMA_CPP]
    subprocess.run(command, input="\n".join(lines), text=True, check=True, timeout=1800)
    return root


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source")
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_converters_files_give_the_originals_logits(converted, name):
    original = converted / name / "original"
    assert not (original / "error.txt").exists(), (original / "error.txt").read_text()
    # The converter is run without its part for tokenizers.
    with (
        mock.patch.object(GgufSource, "tokenizer", return_value=load_tokenizer(original)),
        mock.patch.object(GgufSource, "generation_config", return_value={"eos_token_id": 2}),
    ):
        assert_same_answer(converted / name / "M.gguf", original)
