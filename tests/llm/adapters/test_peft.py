"""Adapters that PEFT has made give the logits that PEFT gives."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import adapted_job, make_adapter, peft_logits, replies_and_references
from tests.support.cards.gaudi import Gaudi
from tests.support.cards.nvidia import Nvidia
from tests.support.engine import Harness, random_prompt
from tests.support.families import VARIANTS
from tests.support.gguf_models import (
    BLOCK_SHAPE,
    convert,
    exact_in_q8_0,
    make_random_gguf,
    write_model,
)
from tests.support.kernels import BUILDS
from tests.support.logits import rms, transformers_logits
from tests.support.models import GRANITE, SMOL, folder_of, make_small

PROMPT = random_prompt(45)
EXACT = {"backend": "torch", "dtype": "float32"}
SMALL = {"slots": 4, "max_model_len": 64, "threads": 1}
# These reorder rows, cut one module in two, and adapt a matrix after the last state is written.
QUICK_FAMILIES = ("qwen3_5", "granite_4_mamba_groups")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def plain_and_dora(base, folder, **options):
    return {
        "plain": str(make_adapter(base, folder / "plain", **options)),
        "dora": str(make_adapter(base, folder / "dora", 1, use_dora=True, **options)),
    }


def assert_small_beside_the_adapters_effect(harness, base, adapters, share):
    for ours, exact, text in replies_and_references(harness, base, adapters, PROMPT):
        ends = list(range(len(PROMPT), len(text) + 1))
        effect = rms(exact - transformers_logits(base, torch.float32, text, ends))
        assert rms(ours - exact) < share * effect


def assert_equal_in_float32(harness, base, adapters, prompt=PROMPT):
    for ours, exact, _ in replies_and_references(harness, base, adapters, prompt):
        np.testing.assert_allclose(ours, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "hpu"])
def test_the_definition_gives_pefts_logits(base, adapters, backend):
    with Harness(base, lora_modules=adapters, backend=backend, dtype="float32", **SMALL) as harness:
        assert_equal_in_float32(harness, base, adapters)


@pytest.mark.parametrize("build", BUILDS)
def test_every_build_gives_them_too(base, adapters, build):
    with Harness(base, build, lora_modules=adapters, **SMALL) as harness:
        assert_small_beside_the_adapters_effect(harness, base, adapters, 0.15)


def test_quantized_weights_take_adapters(base, adapters):
    some = {name: adapters[name] for name in ("plain", "dora")}
    with Harness(base, quantization="int8", lora_modules=some, **SMALL) as harness:
        assert_small_beside_the_adapters_effect(harness, base, some, 0.15)


@pytest.mark.parametrize("name", [n if n in QUICK_FAMILIES else slow(n) for n in VARIANTS])
def test_every_family_takes_adapters_on_all_its_linear_layers(name, tmp_path):
    base = make_small(tmp_path / "base", **VARIANTS[name])
    adapters = plain_and_dora(base, tmp_path)
    with Harness(base, lora_modules=adapters, **EXACT | SMALL) as harness:
        assert_equal_in_float32(harness, base, adapters)
    with Harness(base, lora_modules=adapters, **SMALL) as harness:
        assert_small_beside_the_adapters_effect(harness, base, adapters, 0.25)


def test_a_gguf_file_whose_fused_parts_differ_in_type_takes_adapters(tmp_path):
    file = make_random_gguf(base := tmp_path / "base", ["Q4_K", "Q6_K", "Q8_0", "F16", "Q5_1"])
    adapters = plain_and_dora(base, tmp_path)
    with Harness(file, lora_modules=adapters, **SMALL) as harness:
        matrices = harness.backend._decoder.weights.matrices
        assert {each.is_gated for each in matrices if isinstance(each.data, tuple)} == {False, True}
        assert_small_beside_the_adapters_effect(harness, base, adapters, 0.15)


def test_an_adapter_fits_a_gguf_file_whose_converter_split_and_reordered_its_modules(tmp_path):
    config = VARIANTS["granite_4_moe"] | BLOCK_SHAPE | {"shared_intermediate_size": 64}
    config |= {"mamba_n_heads": 8, "mamba_d_head": 16, "edit": exact_in_q8_0}
    base = make_small(tmp_path / "base", **config)
    file = write_model(tmp_path / "model.gguf", *convert(base), "Q8_0")
    adapters = plain_and_dora(base, tmp_path)
    with Harness(file, lora_modules=adapters, **EXACT | SMALL) as harness:
        assert_equal_in_float32(harness, base, adapters)


def test_doras_magnitudes_count_even_where_b_is_still_zero(base, tmp_path):
    folder = make_adapter(base, tmp_path, use_dora=True)
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({n: x * 0 if "lora_B" in n else x for n, x in tensors.items()}, path)
    with Harness(base, lora_modules={"a": str(folder)}, **SMALL) as harness:
        assert_small_beside_the_adapters_effect(harness, base, {"a": folder}, 0.15)


@pytest.mark.slow
def test_cuda_graphs_give_pefts_logits(base, adapters, monkeypatch):
    Nvidia().install(monkeypatch)
    sizes = {"slots": 4, "max_model_len": 64, "max_num_batched_tokens": 8}
    with Harness(base, device="auto", dtype="float32", lora_modules=adapters, **sizes) as harness:
        assert_equal_in_float32(harness, base, adapters, PROMPT[:5])
        assert harness.steps("decode")["replay"] == sum(harness.steps("decode").values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [True, False], ids=["graphs", "compiled"])
def test_a_gaudi_gives_pefts_logits(base, adapters, monkeypatch, is_lazy):
    Gaudi(256 << 20, is_lazy=is_lazy).install(monkeypatch)
    some = {name: adapters[name] for name in ("plain", "dora")}
    sizes = {"slots": 2, "max_model_len": 64, "max_num_batched_tokens": 32}
    with Harness(base, device="auto", lora_modules=some, **sizes) as harness:
        assert_small_beside_the_adapters_effect(harness, base, some, 0.25)
        assert harness.steps("decode")["replay"] == sum(harness.steps("decode").values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, GRANITE])
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_on_real_weights_we_are_as_close_to_fp32_as_pefts_bf16_is(model, use_dora, tmp_path):
    base = folder_of(model)
    adapter = make_adapter(base, tmp_path, strength=0.06, r=16, use_dora=use_dora)
    with Harness(base, lora_modules={"a": str(adapter)}, slots=2, max_model_len=128) as harness:
        text = "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years, and"
        prompt = harness.model.jobs.vocabulary.encode(text)
        [result] = harness.run(adapted_job(harness, "a", prompt, 24))
    tokens, ours = prompt + result.tokens[:-1], np.array(result.logits)
    del harness
    exact = peft_logits(base, adapter, tokens, 24)
    yardstick = rms(peft_logits(base, adapter, tokens, 24, torch.bfloat16) - exact)
    ends = list(range(len(prompt), len(tokens) + 1))
    effect = rms(transformers_logits(base, torch.float32, tokens, ends) - exact)
    print(f"error {rms(ours - exact):.4f}, PEFT's in bf16 {yardstick:.4f}, effect {effect:.4f}")
    assert rms(ours - exact) <= min(yardstick, 0.1 * effect)
