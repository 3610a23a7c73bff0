"""The estimates, against what real loads take."""

import gc
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm.backends.cpu.memory import Arena
from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.hardware import return_freed_memory
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.cards.gaudi import Gaudi
from tests.support.families import VARIANTS
from tests.support.gguf_models import make_gguf
from tests.support.memory import MB
from tests.support.models import GPT2, GRANITE, GRANITE_MOE, SMOL, make_small
from tests.support.packers import SCHEMES, quantize_model

WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "head_dim": 64}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def packed(monkeypatch):
    """The size of each matrix that the cpu back end packs."""
    sizes, take = [], Arena.take
    monkeypatch.setattr(Arena, "take", lambda self, size: sizes.append(size) or take(self, size))
    return sizes


def estimate_and_load(model, **settings):
    loader = RunnerLoader(EngineSettings(model=str(model), **settings), Device())
    return loader.reserve(4).account.need, loader.load(4)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_dense_weights(wide, packed, quantization):
    need, _ = estimate_and_load(wide, quantization=quantization)
    assert need.weights == pytest.approx(sum(packed), rel=0.01)


@pytest.mark.parametrize(
    "variant", [VARIANTS["qwen3_moe"], VARIANTS["nemotron_3"], {"tie_word_embeddings": True}]
)
def test_experts_recurrent_layers_and_a_tied_head(tmp_path, packed, variant):
    need, runner = estimate_and_load(make_small(tmp_path, **variant))
    assert need.weights == pytest.approx(sum(packed), rel=0.05)
    assert need.cache.wanted == runner.capacity.pages * runner.backend.cache_layout.page_bytes


@pytest.mark.parametrize("tensor_type", ["Q4_0", "F32"])
def test_a_gguf_file(tmp_path, packed, tensor_type):
    need, _ = estimate_and_load(make_gguf(tmp_path / "m.gguf", tensor_type=tensor_type, **WIDE))
    assert need.weights == pytest.approx(sum(packed), rel=0.02)


@pytest.mark.parametrize(
    ("scheme", "quantization"),
    [("awq", "none"), ("modelopt_nvfp4", "none"), ("fp8", "none"), ("fp8", "int4")],
)
def test_quantized_safetensors(wide, tmp_path, packed, scheme, quantization):
    folder, _ = quantize_model(wide, tmp_path, SCHEMES[scheme])
    need, _ = estimate_and_load(folder, quantization=quantization)
    assert 0.9 < need.weights / sum(packed) < 1.02


def test_tensors_that_are_never_read_do_not_count(wide, tmp_path, packed):
    folder, _ = quantize_model(wide, tmp_path, SCHEMES["awq"])
    tensors = load_file(folder / "model.safetensors")
    unread = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(100_000)}
    save_file(tensors | unread, folder / "model.safetensors")
    need, _ = estimate_and_load(folder)
    assert 0.9 < need.weights / sum(packed) < 1.02


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_fallback(wide, dtype):
    need, runner = estimate_and_load(wide, backend="transformers", dtype=dtype)
    assert need.weights == sum(each.nbytes for each in runner.backend._model.parameters())
    assert need.cache.wanted == runner.capacity.pages * runner.backend.cache_layout.page_bytes


def test_a_card_that_dequantizes(wide, tmp_path, monkeypatch):
    folder, _ = quantize_model(wide, tmp_path, SCHEMES["awq"])
    Gaudi(256 * MB, is_lazy=True).install(monkeypatch)
    settings = EngineSettings(model=str(folder))
    loader = RunnerLoader(settings, device := find_device(settings))
    before, need = device.free_memory(), loader.reserve(1).account.need
    loader._load_weights()
    assert "dequantized" in loader.builder.backend.description
    assert need.weights == pytest.approx(before - device.free_memory(), rel=0.01)


def test_a_steps_buffers(wide):
    need, runner = estimate_and_load(wide)
    step = max(graph.nbytes for graph in runner.dispatcher.store.graphs.values())
    assert 0.5 < need.buffers / (step + runner.backend._state.logits.nbytes) < 1.2


def own_memory():
    gc.collect()  # Or earlier tests' garbage could be freed during the load.
    return_freed_memory()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (SMOL, {}),
        (GRANITE, {"quantization": "int8"}),
        (GRANITE_MOE, {"quantization": "int4"}),
        (GPT2, {"dtype": "bfloat16"}),
    ],
)
def test_real_models_against_the_processs_memory(model, settings):
    loader = RunnerLoader(EngineSettings(model=model, **settings), Device())
    need, before = loader.reserve(4).account.need, own_memory()
    runner = loader.load(4)
    print(model, need.weights / MB, (own_memory() - before) / MB, runner.backend.description)
    assert 0.9 < need.weights / (own_memory() - before) < 1.02
