"""A rank's rows and columns of quantized files, and of adapters."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from llm.ops.linear import linear
from llm.weights import quantized
from llm.weights.quantized import Quantized, dense
from llm.weights.sharding import pick_columns
from tests.llm.sharding.conftest import SHARDABLE
from tests.support.adapters import adapted_job, make_adapter
from tests.support.coded import FORMATS, exact_operands, random_weights, stored_matrix
from tests.support.engine import Harness, random_prompt
from tests.support.families import VARIANTS
from tests.support.gguf_models import make_gguf, make_random_gguf
from tests.support.kernels import BUILDS
from tests.support.logits import open_runner, our_logits, rms
from tests.support.models import make_small
from tests.support.ops import Kernels, by_definition, row_errors
from tests.support.packers import SCHEMES, quantize_model
from tests.support.rank_threads import rank_threads

TOKENS, ENDS = random_prompt(20), [12, 19, 20]
# With four ranks, attention's output matrix is cut inside its blocks. The MLP's shares differ.
WIDTHS = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 64}
QUICK_SCHEMES = ("awq",)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("original"), **SHARDABLE["biases"] | WIDTHS)


@pytest.mark.parametrize("block_format", FORMATS.values(), ids=FORMATS)
def test_columns_keep_their_values_and_their_codes_wherever_a_block_is_cut(block_format):
    whole, kernels = random_weights(block_format, 5, 1024), Kernels(BUILDS[0])
    for first, end in (256, 768), (128, 1024), (192, 512), (96, 416):
        own = pick_columns(whole, torch.arange(first, end))
        assert own.format.codes.bits == block_format.codes.bits
        assert torch.equal(own.dequantize(), whole.dequantize()[:, first:end])
        args = (linear, exact_operands(3, end - first), stored_matrix([own]))
        assert row_errors(kernels.run(*args), by_definition(*args)).max() < 1e-3


@pytest.mark.parametrize(("run", "keeps_codes"), [(256, True), (64, True), (16, False), (1, False)])
def test_reordered_columns_keep_their_codes_if_they_lie_in_runs(run, keeps_codes):
    """The two halves of the inputs take turns, as DeltaNet's value heads do in GGUF."""
    order = torch.arange(1024).view(2, -1, run).transpose(0, 1).flip(0).flatten()
    whole = replace(random_weights(FORMATS["Q4_K"], 5, 1024), input_order=order)
    columns = torch.arange(512, 1024)
    own = pick_columns(whole, columns)
    assert torch.equal(dense(own), whole.dequantize()[:, columns])
    assert isinstance(own, Quantized) == keeps_codes


def check(model, *sizes):
    exact, alone = (
        our_logits(model, x, TOKENS, ENDS, threads=1) for x in (torch.float32, BUILDS[0])
    )
    for ranks in sizes:
        with rank_threads(ranks):
            ours = our_logits(model, torch.float32, TOKENS, ENDS, threads=1)
            np.testing.assert_allclose(ours, exact, atol=1e-4 * exact.std(), rtol=1e-4)
            ours = our_logits(model, BUILDS[0], TOKENS, ENDS, threads=1)
            assert rms(ours - exact) < 1.5 * rms(alone - exact)


@pytest.mark.parametrize("scheme", [n if n in QUICK_SCHEMES else slow(n) for n in SCHEMES])
def test_quantized_safetensors(original, tmp_path, scheme):
    check(quantize_model(original, tmp_path, SCHEMES[scheme])[0], 4)


@pytest.mark.parametrize("scheme", [slow("fp8"), slow("gptq_act_order")])
def test_quantized_experts(tmp_path, scheme):
    config = SHARDABLE["mixtral"] | WIDTHS | {"num_experts_per_tok": 5}
    original = make_small(tmp_path / "original", **config)
    check(quantize_model(original, tmp_path, SCHEMES[scheme])[0], 2, 4)


def test_a_gguf_file_of_mixed_types(tmp_path):
    check(make_random_gguf(tmp_path / "model", ["Q4_K", "Q6_K", "Q8_0", "IQ2_XS", "Q5_1"]), 4)


@pytest.mark.slow
def test_a_gguf_file_whose_converter_reordered_the_value_heads(tmp_path):
    config = VARIANTS["qwen3_5_moe"] | {"wrapper": None, "hidden_size": 64, "head_dim": 256}
    config |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    config |= {"num_experts_per_tok": 5, "linear_num_value_heads": 6, "vocab_size": 300}
    check(make_gguf(tmp_path / "model.gguf", **config), 2)


def test_reordered_inputs_cost_only_attentions_output_its_codes(original, tmp_path, caplog):
    folder, _ = quantize_model(original, tmp_path, SCHEMES["gptq_act_order"])
    with rank_threads(2):
        backend = open_runner(folder, BUILDS[0], 32, threads=1).backend
    plain = [x for x in backend._decoder.weights.matrices if x.role == "plain"]
    dense_ones = [x for x in plain if not (isinstance(x.data, tuple) or x.data.coding)]
    assert {x.layouts[0][0].name.split(".")[-2] for x in dense_ones} == {"o_proj"}
    assert "2 matrices are dequantized" in caplog.text


@pytest.mark.parametrize("scheme", ["awq", slow("gptq"), slow("fp8"), slow("compressed_nvfp4")])
def test_all_ranks_together_decode_each_code_once(original, tmp_path, scheme):
    folder, _ = quantize_model(original, tmp_path, SCHEMES[scheme])
    plain, counts = quantized.Deferred, []

    def counted(shape, read):
        def counting(*window):
            counts.append((blocks := read(*window)).numel())
            return blocks

        return plain(shape, counting)

    def decoded(ranks):
        counts.clear()
        with mock.patch.object(quantized, "Deferred", counted), rank_threads(ranks):
            open_runner(folder, BUILDS[0], 32, threads=1)
        return sum(counts)

    # A block that two ranks share is decoded by both.
    assert 0 < decoded(1) <= decoded(2) < 1.15 * decoded(1)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("biases", "gptq_act_order"),
        *(slow(name, None) for name in ("biases", "tied", "phi3", "qwen3_5_moe", "nemotron_3")),
        *(slow(name, None) for name in ("deepseek_v2_lite", "olmo3", "gemma4_shared_kv")),
    ],
)
def test_adapters_are_cut_with_their_matrices(checkpoint, original, tmp_path, name, scheme):
    model = base = checkpoint(name)
    if scheme:
        model, base = quantize_model(original, tmp_path, SCHEMES[scheme])
    adapters = {
        "dora": str(make_adapter(base, tmp_path / "dora", use_dora=True)),
        "head": str(make_adapter(base, tmp_path / "head", target_modules=["lm_head"])),
    }

    def logits(ranks, **settings):
        sizes = {"slots": 3, "max_model_len": 32, "threads": 1, "enforce_eager": True}
        with rank_threads(ranks):
            harness = Harness(model, lora_modules=adapters, **sizes, **settings)
        with harness:
            results = harness.run(*(adapted_job(harness, n, TOKENS, 1) for n in [*adapters, None]))
        return np.array([each.logits for each in results])

    exact = logits(1, backend="torch", dtype="float32")
    ours = logits(2, backend="torch", dtype="float32")
    np.testing.assert_allclose(ours, exact, atol=1e-4 * exact.std(), rtol=1e-4)
    effect = min(rms(each - exact[-1]) for each in exact[:-1])
    assert rms(logits(2) - exact) < 0.15 * effect
