"""Checkpoints that the formats' own packages write, against those packages' dequantization.

Each test skips unless its package can be imported: compressed-tensors, auto-round or
nvidia-modelopt. Run this file in a process of its own, since they patch transformers.
"""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm.weights.checkpoint import Checkpoint
from llm.weights.quantized import Quantized
from tests.support.families import VARIANTS, draw_like_trained
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import make_small
from tests.support.packers import SCHEMES, gptq, is_projection, quantize_model

pytestmark = pytest.mark.slow

TOKENS, ENDS = list(range(5, 290, 15)), [12, 19]
# With `g_idx`, auto-round fails on a matrix that has more outputs than inputs.
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "edit": draw_like_trained,
}
MODELS = {"dense": SHAPE, "experts": VARIANTS["qwen3_moe"] | SHAPE | {"moe_intermediate_size": 256}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return cache(lambda model: make_small(tmp_path_factory.mktemp(model), **MODELS[model]))


def tensors_of(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


def check(original, folder, marker, dequantize):
    """`dequantize` takes the tensors of each module that has one named `marker`."""
    stored, plain = tensors_of(folder), tensors_of(original)
    checkpoint = Checkpoint(str(folder))
    checkpoint.fetch_weights()
    modules = [name.removesuffix(marker) for name in stored if name.endswith(f".{marker}")]
    assert len(modules) >= 14
    for module in modules:
        own = {k.removeprefix(module): x for k, x in stored.items() if k.startswith(module)}
        ours = checkpoint.read(name := f"{module}weight")
        assert isinstance(ours, Quantized)
        plain[name] = dequantize(own)
        # With float32 scales, a code and its zero point each round before they are subtracted.
        assert_close(ours.dequantize(), plain[name], rtol=2e-6, atol=0)
    reference = shutil.copytree(original, folder.with_name("reference"))
    floats = {name: tensor.float().contiguous() for name, tensor in plain.items()}
    save_file(floats, reference / "model.safetensors", {"format": "pt"})
    expected = transformers_logits(reference, torch.float32, TOKENS, ENDS)
    assert rms(our_logits(folder, torch.float32, TOKENS, ENDS) - expected) < 1e-4 * rms(expected)


def linear_tree(tensors):
    """The projections as modules, with each expert on its own, as llm-compressor has them."""
    root = nn.Module()
    for name in filter(is_projection, list(tensors)):
        *path, leaf, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        weight = tensors.pop(name).float()
        parent.add_module(leaf, nn.Linear(*reversed(weight.shape), bias=False))
        getattr(parent, leaf).weight.data = weight
    return root


def calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, overall = module.weight.data, None
    rows, columns = torch.atleast_2d(module.weight_scale).shape
    tiles = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    arguments = module.quantization_scheme.weights
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
    module.weight_scale.data = scales.view_as(module.weight_scale)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "preset",
    [
        *("W2A16", "W3A16", "W4A16", "W4A16_ASYM", "W5A16", "W6A16", "W8A16", "W8A8", "W4A8"),
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4", "NVFP4A16"),
    ],
)
def test_compressed_tensors(original, model, preset, tmp_path):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    folder = shutil.copytree(original(model), tmp_path / "quantized")
    tree = linear_tree(tensors := tensors_of(folder))
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(tree, config)
    linears = [each for each in tree.modules() if isinstance(each, nn.Linear)]
    for module in linears:
        calibrate(module)
    compressor = package.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(str(folder))
    save_file(tensors | tree.state_dict(), folder / "model.safetensors", {"format": "pt"})
    scheme = linears[0].quantization_scheme

    def dequantize(own):
        if "weight_global_scale" not in own:
            codec = package.BaseCompressor.get_value_from_registry(scheme.format.value)
            return codec.decompress(own, scheme)["weight"].float()
        # Its own `decompress` would round NVFP4 to bfloat16.
        rows, pairs = own["weight_packed"].shape
        codes = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * pairs, torch.float32)
        scales, overall = own["weight_scale"].float(), own["weight_global_scale"]
        return quantization.dequantize(codes, scales, args=scheme.weights, global_scale=overall)

    check(original(model), folder, "weight_scale", dequantize)


def dequantize_gptq(own, bits, group, version):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    inputs, outputs = len(own["qweight"]) * 32 // bits, own["qweight"].shape[1]
    kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
    layer = kind(bits, group, inputs, outputs, bias=False, g_idx="g_idx" in own)
    layer.load_state_dict({key: x for key, x in own.items() if key != "bias"})
    return layer.float()(torch.eye(inputs)).T


@pytest.mark.parametrize(
    ("model", "export", "bits", "group", "symmetric", "layout"),
    [
        ("dense", "auto_gptq", 4, 128, True, 1),
        ("dense", "auto_gptq", 3, 64, True, 1),
        ("dense", "auto_gptq", 8, -1, True, 1),
        ("dense", "auto_gptq", 4, 32, False, 1),
        ("dense", "auto_awq", 4, 128, False, "awq"),
        ("dense", "auto_round", 2, 32, True, 1),
        ("dense", "auto_round", 2, 32, False, 2),
        ("dense", "auto_round:gptqmodel", 4, 64, False, 2),
        ("dense", "auto_round:auto_awq", 4, 64, False, "awq"),
        ("experts", "auto_gptq", 4, 128, True, 1),
        ("experts", "auto_awq", 4, 32, False, "awq"),
        ("experts", "auto_round", 4, 128, True, 1),
    ],
)
def test_auto_round(original, model, export, bits, group, symmetric, layout, tmp_path):
    package = pytest.importorskip("auto_round")
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    source = original(model)
    sizes = {"bits": bits, "group_size": group, "sym": symmetric}
    loaded = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    rounder = package.AutoRound(*loaded, iters=0, disable_opt_rtn=True, device_map="cpu", **sizes)
    rounder.quantize_and_save(str(tmp_path / "export"), format=export)
    [config] = (tmp_path / "export").rglob("config.json")
    assert json.loads(config.read_text())["quantization_config"]["bits"] == bits

    def dequantize(own):
        if layout == "awq":
            return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, group).T
        return dequantize_gptq(own, bits, group, layout)

    check(source, config.parent, "qweight", dequantize)


@pytest.mark.parametrize("model", MODELS)
def test_activation_order_as_auto_round_reads_it(original, model, tmp_path):
    """It writes no such files. Unlike GPTQModel, it lets no zero point wrap around, as v1's may."""
    pytest.importorskip("auto_round")
    scheme = gptq(group=32, symmetric=False, shuffled=True, version=2)
    folder, _ = quantize_model(original(model), tmp_path, scheme)
    check(original(model), folder, "qweight", lambda own: dequantize_gptq(own, 4, 32, version=2))


@pytest.mark.parametrize("model", MODELS)
def test_modelopt_nvfp4(original, model, tmp_path):
    """Its quantizer makes the tensors, which get the names that its exporter gives them."""
    kind = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def pack(name, shape):
        codes, scales, overall = kind.quantize(weight := torch.randn(shape) / shape[1] ** 0.5, 16)
        stored = {"": codes._quantized_data, "_scale": scales, "_scale_2": overall}
        return {name + suffix: tensor for suffix, tensor in stored.items()}, weight

    def dequantize(own):
        rows, pairs = own["weight"].shape
        scales = {"scale": own["weight_scale"], "double_scale": own["weight_scale_2"]}
        codes = kind(torch.Size([rows, 2 * pairs]), torch.float32, own["weight"])
        return codes.dequantize(block_sizes={-1: 16}, **scales)

    scheme = SCHEMES["modelopt_nvfp4"]._replace(pack=pack)
    folder, _ = quantize_model(original(model), tmp_path, scheme)
    check(original(model), folder, "weight_scale_2", dequantize)
