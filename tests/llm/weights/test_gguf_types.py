"""Every GGUF tensor type gives the values that the `gguf` package gives."""

import logging
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.types import FLOATS, FORMATS, TYPES
from llm.weights.quantized import Quantized, dense
from tests.support.engine import random_prompt
from tests.support.gguf_models import make_random_gguf
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits

QUANTIZED = [each.name for each in TYPES.values() if each.name not in FLOATS]


def written(path, array, kind=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("first", np.ones(3, np.float32))
    writer.add_tensor("x", array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GgufFile(path)


def random_rows(kind, *outer, blocks=2):
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rows = np.random.default_rng(0).integers(0, 256, (*outer, blocks * block_bytes), np.uint8)
    if kind == "MXFP4":  # This scale is NaN in the standard, and a number in ggml.
        rows[..., ::block_bytes] %= 255
    return rows


def test_the_types_have_the_numbers_and_sizes_of_the_gguf_package():
    for number, (name, *sizes) in TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (kind.name, gguf.GGML_QUANT_SIZES[kind]) == (name, tuple(sizes))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", QUANTIZED)
def test_random_blocks_give_the_same_values(tmp_path, kind):
    rows = random_rows(kind, 3, 200)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    file = written(tmp_path / "x.gguf", rows, kind)
    weight = file.read("x")
    assert weight.shape == file.shapes["x"] == expected.shape
    assert weight.format.name == file.types["x"] == kind
    found, finite = weight.dequantize().numpy(), np.isfinite(expected)
    assert finite.mean() > 0.9
    assert np.array_equal(np.isfinite(found), finite)
    assert np.array_equal(found[finite], expected[finite])
    if kind in FORMATS:  # Even the signs of zeros agree.
        assert found[finite].tobytes() == expected[finite].tobytes()
    assert torch.equal(file.read("x", 2).blocks, weight[2].blocks)


@pytest.mark.parametrize(
    "kinds",
    [
        ["Q4_K", "Q6_K", "Q2_K", "IQ4_XS", "IQ2_XS", "F16", "Q5_1"],
        *(pytest.param([each.name], marks=pytest.mark.slow) for each in TYPES.values()),
    ],
    ids="-".join,
)
def test_logits_are_those_of_transformers_on_the_dequantized_file(tmp_path, kinds):
    path, tokens, ends = make_random_gguf(tmp_path / "model", kinds), random_prompt(40), [1, 39, 40]
    exact = transformers_logits(tmp_path / "model", torch.float32, tokens, ends)
    # The C kernels round their operands to 8 bits, which the torch back end does not.
    for build, tolerance in ((torch.float32, 1e-4), (BUILDS[0], 0.04), (BUILDS[-1], 0.04)):
        assert rms(our_logits(path, build, tokens, ends) - exact) < tolerance * exact.std(), build


@pytest.mark.parametrize("kind", ["Q8_0", "TQ1_0"])
def test_a_quantized_vector_is_a_plain_tensor(tmp_path, kind):
    number = gguf.GGMLQuantizationType[kind]
    row = gguf.quantize(np.linspace(-1, 1, 256, dtype=np.float32), number)
    vector = written(tmp_path / "x.gguf", row, kind).read("x")
    assert np.array_equal(vector.numpy(), gguf.dequantize(row, number))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_log_line_tells_what_widened_weights_take(tmp_path, caplog):
    file = written(tmp_path / "x.gguf", random_rows("IQ2_XS", 2, 8), "IQ2_XS")
    with caplog.at_level(logging.INFO, "llm"):
        taken = file.read("x", 0).blocks.numel() + file.read("x", 1).blocks.numel()
    [record] = caplog.records
    assert record.args == ("IQ2_XS", 2 * 8 * 2 * 74 / 2**30, taken / 2**30)


@pytest.mark.parametrize(
    ("shape", "last", "form"),
    [
        ((2, 4, 64), 1.0, torch.bfloat16),
        ((2, 4, 64), 1.001, Quantized),
        ((8200, 32), 1.001, Quantized),
        ((4, 5), 1.001, torch.float16),
        ((64,), 1.001, torch.float16),
    ],
)
def test_f16_is_never_rounded(tmp_path, shape, last, form):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().half()
    values.view(-1)[-1] = last
    file = written(tmp_path / "x.gguf", values.numpy())
    weight = file.read("x")
    assert getattr(weight, "dtype", Quantized) == form
    assert torch.equal(dense(weight).float(), values.float())
    if len(shape) == 3:  # A stack's matrices all get one form.
        assert type(file.read("x", 0)) is type(weight)


def test_a_stacks_experts_share_one_file_descriptor(tmp_path):
    file = written(tmp_path / "x.gguf", random_rows("Q4_0", 50, 2), "Q4_0")
    before = len(list(Path("/proc/self/fd").iterdir()))
    experts = [file.read("x", index) for index in range(50)]
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 1
    assert torch.equal(experts[49].blocks, file.read("x").blocks[49])


def test_a_mapping_lasts_as_long_as_its_tensor(tmp_path):
    path, values = tmp_path / "x.gguf", torch.arange(64.0).view(2, 32).bfloat16()
    file = written(path, values.view(torch.uint8).numpy(), "BF16")
    row = file.read("x")[1]
    assert torch.equal(row, values[1])
    assert str(path) in Path("/proc/self/maps").read_text()
    del row
    assert str(path) not in Path("/proc/self/maps").read_text()
