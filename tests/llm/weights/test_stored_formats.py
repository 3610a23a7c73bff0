"""Quantized safetensors, one weight at a time: values, sizes, names and refusals."""

import json
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llm.errors import LoadError
from llm.weights.checkpoint import Checkpoint
from llm.weights.formats.detect import pick_format
from llm.weights.quantized import SHORTEST_SPAN
from tests.support import packers
from tests.support.packers import SCHEMES, Scheme, without, write_folder

NAME = "layer.weight"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def opened(folder, scheme, tensors, config=None):
    checkpoint = Checkpoint(str(write_folder(folder, scheme, tensors, config)))
    checkpoint.fetch_weights()
    return checkpoint


def refusal(call, *arguments):
    with pytest.raises(LoadError) as raised:
        call(*arguments)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def assert_same(weight, expected):
    """Only NVFP4's global scale is rounded at all, in float32."""
    assert_close(weight.dequantize(), expected.float(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("shape", [(136, 512), (40, 224)], ids=["whole", "ragged"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_has_the_values_that_were_packed(scheme, shape, tmp_path):
    tensors, expected = SCHEMES[scheme].pack(NAME, shape)
    checkpoint = opened(tmp_path, SCHEMES[scheme], tensors)
    assert list(checkpoint.tensor_names()) == [NAME]
    weight = checkpoint.read(NAME)
    assert_same(weight, expected)
    # These are the limits that back ends rely on.
    form = weight.format
    assert all(start % 8 + bits <= 8 for bits, starts in form.codes.planes for start in starts)
    assert all(form.block_size // x.count % SHORTEST_SPAN == 0 for x in form.scales + form.offsets)
    if shape[1] % 256 == 0:
        assert weight.blocks.nbytes <= 1.1 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_matrices_with_the_same_inputs_have_one_format(scheme, tmp_path):
    first, _ = SCHEMES[scheme].pack("q.weight", (264, 256))
    second, _ = SCHEMES[scheme].pack("k.weight", (32, 256))
    checkpoint = opened(tmp_path, SCHEMES[scheme], first | second)
    assert checkpoint.read("q.weight").format == checkpoint.read("k.weight").format


def test_a_symmetric_weight_in_order_has_no_offsets_and_no_order(tmp_path):
    tensors, _ = SCHEMES["gptq"].pack(NAME, (32, 256))
    weight = opened(tmp_path, SCHEMES["gptq"], tensors).read(NAME)
    assert (weight.format.offsets, weight.format.codes.zero, weight.input_order) == ((), 8, None)


def test_a_large_weight_is_reordered_in_several_steps(tmp_path):
    tensors, expected = SCHEMES["gptq_8"].pack(NAME, (1056, 512))
    assert_same(opened(tmp_path, SCHEMES["gptq_8"], tensors).read(NAME), expected)


@pytest.mark.parametrize("scheme", ["fp8", "fp8_ue8m0", "fp8_ue8m0_bytes"])
def test_stacked_fp8_equals_transformers(scheme, tmp_path):
    tensors, _ = SCHEMES[scheme].pack("stack", (2, 256, 384))
    expected = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)
    assert_same(opened(tmp_path, SCHEMES[scheme], tensors).read("stack"), expected)


def test_mxfp4_equals_transformers_even_at_the_lowest_exponent(tmp_path):
    tensors, _ = packers.pack_gpt_oss("stack", (2, 8, 96))
    tensors["stack_scales"][1, 2, 0] = 0
    expected = convert_moe_packed_tensors(*tensors.values(), dtype=torch.float64).mT
    weight = opened(tmp_path, SCHEMES["mxfp4"], tensors).read("stack")
    assert torch.equal(weight.dequantize(), expected.float())


def test_fbgemm_has_the_scales_of_a_stack_along_either_axis(tmp_path):
    scheme, name = SCHEMES["fbgemm_fp8"], "experts.down_proj"
    tensors, expected = scheme.pack(name, (2, 64, 64))
    tensors[name] = tensors[name].mT
    checkpoint = opened(tmp_path, scheme, tensors, {"model_type": "llama4"})
    assert_same(checkpoint.read(name), expected)


def mixed_compressed(*schemes):
    groups = {str(n): each.config["config_groups"]["group_0"] for n, each in enumerate(schemes)}
    return schemes[0].config | {"format": "mixed-precision", "config_groups": groups}


def mixed_gptq(first, second):
    return first.config | {"dynamic": {"-:.*gate": {}, r"+:1\.": without(second.config, "sym")}}


def mixed_auto_round(first, second):
    return first.config | {"extra_config": {"1": second.config, "lm_head": {"bits": 16}}}


def mixed_modelopt(*schemes):
    layers = {str(n): each.config["quantization"] for n, each in enumerate(schemes)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("mix", "schemes"),
    [
        (mixed_compressed, [x for name, x in SCHEMES.items() if name.startswith("compressed")]),
        (mixed_gptq, [SCHEMES["gptq"], packers.gptq(8, 32)]),
        (mixed_auto_round, [SCHEMES["auto_round_gptq"], packers.gptq(2, 32)]),
        (mixed_modelopt, [SCHEMES["modelopt_fp8"], SCHEMES["modelopt_nvfp4"]]),
    ],
)
def test_one_checkpoint_mixes_schemes_and_plain_weights(mix, schemes, tmp_path):
    packed = [each.pack(f"{n}.weight", (160, 256)) for n, each in enumerate(schemes)]
    tensors = {name: tensor for stored, _ in packed for name, tensor in stored.items()}
    tensors["lm_head.weight"] = torch.randn(4, 256)
    checkpoint = opened(tmp_path, Scheme(mix(*schemes), None), tensors)
    for n, (_, expected) in enumerate(packed):
        assert_same(checkpoint.read(f"{n}.weight"), expected)
    assert torch.equal(checkpoint.read("lm_head.weight"), tensors["lm_head.weight"])


def test_the_names_come_from_the_index_and_only_activations_scales_are_left_out(tmp_path):
    kept = ["a.bias", "router.per_expert_scale", "a.pre_quant_scale", "gone.weight_scale"]
    skipped = ["a.input_scale", "attn.k_scale", "attn.v_proj.v_scale", "up_proj_activation_scale"]
    names = ["a.weight_packed", "a.weight_scale", "a.weight_shape", *kept, *skipped]
    (write_folder(tmp_path, SCHEMES["compressed_int4"], {}) / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert set(Checkpoint(str(tmp_path)).tensor_names()) == {"a.weight", *kept}


@pytest.mark.parametrize(
    "place",
    [
        lambda section: {"text_config": {"quantization_config": section}},
        lambda section: {"compression_config": section},
        lambda section: {"quantization_config": section | {"quant_method": "Compressed-Tensors"}},
    ],
)
def test_the_config_is_found_wherever_its_writer_put_it(place, tmp_path):
    scheme = SCHEMES["compressed_int4"]
    tensors, expected = scheme.pack(NAME, (8, 128))
    write_folder(tmp_path, scheme, tensors)
    (tmp_path / "config.json").write_text(json.dumps(place(scheme.config)), encoding="utf-8-sig")
    checkpoint = Checkpoint(str(tmp_path))
    checkpoint.fetch_weights()
    assert checkpoint.config()["quantization_config"]["format"] == "pack-quantized"
    assert_same(checkpoint.read(NAME), expected)


def changed(scheme, **changes):
    return SCHEMES[scheme].config | changes


def with_weights(**changes):
    config = deepcopy(SCHEMES["compressed_int4"].config)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "new\nline" * 99}, r"'new\nline"),
        (changed("awq", version="gemv"), "version 'gemv'"),
        (changed("awq", version=None, format="marlin"), "version 'marlin'"),
        (changed("awq", backend="llm-awq"), "'llm-awq'"),
        (changed("awq", bits=8), "bits = 8"),
        (changed("awq", group_size=24), "groups of 24"),
        (changed("gptq", group_size=0), "groups of 0"),
        (changed("gptq", bits="four"), "bits"),
        (changed("gptq", bits=5), "bits = 5"),
        (changed("gptq", checkpoint_format="marlin"), "'marlin'"),
        (changed("gptq", is_marlin_format=True), "is_marlin_format"),
        (changed("gptq", pack_dtype="int16"), "'int16'"),
        (changed("gptq", rotation="hadamard"), "rotation"),
        (changed("gptq", dynamic={"+:.*": {"group_size": 8}}), "groups of 8"),
        (changed("gptq", dynamic={str(n): {"group_size": 16 * n} for n in range(99)}), "than 64"),
        (changed("auto_round_gptq", data_type="mx_fp"), "'mx_fp'"),
        (changed("auto_round_gptq", packing_format="mlx"), "'mlx'"),
        (changed("auto_round_gptq", rotation_config={"block_size": 32}), "rotation_config"),
        (changed("compressed_int4", transform_config={"config_groups": {}}), "transform_config"),
        (changed("compressed_int4", sparsity_config={"format": "sparse-bitmask"}), "bitmask"),
        (packers.compressed("marlin-24", None, num_bits=4).config, "'marlin-24'"),
        (packers.compressed("dense", None, num_bits=4).config, "'dense'"),
        (with_weights(group_size=8), "groups of 8"),
        (with_weights(num_bits=7), "num_bits = 7"),
        (with_weights(type="codebook"), "'codebook'"),
        (with_weights(type="float"), "FP4 in groups of 128"),
        (with_weights(type="float", num_bits=8, symmetric=False), "zero points"),
        (with_weights(strategy="attn_head"), "'attn_head'"),
        (with_weights(strategy="block", block_structure="8x8"), "blocks of [8, 8]"),
        (changed("fp8", fmt="e5m2"), "'e5m2'"),
        (changed("fp8", weight_block_size=[128, 16]), "blocks of [128, 16]"),
        (changed("fp8", expert_dtype="fp4"), "'fp4'"),
        ({"quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(section, cause):
    message = refusal(pick_format, section)
    assert cause in message
    assert len(message) < 250


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "cause"),
    [
        ("awq", "qzeros", None, "lack layer.qzeros"),
        ("awq", "scales", lambda x: x[:1], "fits none"),
        ("awq", "qweight", lambda x: x.long(), "is int64, not int32"),
        ("awq", "weight", lambda _: torch.ones(32, 256), "does not go with"),
        ("gptq", "scales", lambda x: x / 0, "not a finite number"),
        ("gptq", "qzeros", lambda x: x + 0x11111111, "off by one for GPTQ v1"),
        ("gptq", "g_idx", lambda x: x * 0, "does not put 128 inputs in each group"),
        ("gptq", "g_idx", lambda x: x + 7, "does not put 128 inputs in each group"),
        ("gptq_act_order", "g_idx", None, "sets desc_act"),
        ("compressed_int4_act_order", "weight_g_idx", None, "sets actorder"),
        ("compressed_int4_zeros", "weight_zero_point", None, "lack layer.weight_zero_point"),
        ("compressed_int4", "weight_shape", lambda x: x << 40, "does not fit the codes"),
        ("compressed_fp8_tensor", "weight_zero_point", lambda _: torch.ones(1), "is not zero"),
        ("compressed_nvfp4", "weight_global_scale", lambda x: x * 0, "is zero"),
        ("compressed_nvfp4", "weight_global_scale", None, "lack layer.weight_global_scale"),
        ("fp8", "weight_scale_inv", None, "the weights lack its scales"),
        ("fp8", "weight", lambda x: x.float().to(torch.float8_e5m2), "is float8_e5m2"),
        ("fp8", "weight", lambda x: x[:, :250], "no multiple of 32"),
        ("mxfp4", "weight_scales", lambda x: x | 255, "not a finite number"),
    ],
)
def test_a_corrupt_tensor_is_named(scheme, suffix, change, cause, tmp_path):
    tensors, _ = SCHEMES[scheme].pack(NAME, (32, 256))
    stored = tensors.pop(f"layer.{suffix}", None)
    if change:
        tensors[f"layer.{suffix}"] = change(stored)
    message = refusal(opened(tmp_path, SCHEMES[scheme], tensors).read, NAME)
    assert cause in message
    assert "layer." in message


def test_codes_without_a_config_are_refused(tmp_path):
    tensors, _ = SCHEMES["fp8"].pack(NAME, (32, 256))
    assert "no config says how" in refusal(opened(tmp_path, Scheme(None, None), tensors).read, NAME)


DAMAGES = [
    lambda x: x.flatten(),
    lambda x: x[None],
    lambda x: x.flatten()[:0],
    lambda x: x.flatten()[0],
    lambda x: torch.atleast_1d(x)[1:],
    lambda x: torch.atleast_1d(x)[..., 1:],
    lambda x: torch.atleast_2d(x).mT,
    lambda x: x.float().to(torch.int16),
]


QUICK = ("awq", "gptq_act_order", "compressed_int4_zeros", "fp8", "mxfp4", "modelopt_nvfp4")


@pytest.mark.parametrize(
    "scheme", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in SCHEMES]
)
def test_a_misshapen_tensor_is_refused_or_changes_nothing(scheme, tmp_path):
    """A weight of another shape is left to the reader, which knows the right one."""
    tensors, expected = SCHEMES[scheme].pack(NAME, (160, 384))
    cases = [(name, damage) for name in tensors for damage in DAMAGES]
    refused = 0
    for name, damage in cases:
        checkpoint = opened(tmp_path, SCHEMES[scheme], tensors | {name: damage(tensors[name])})
        try:
            weight = checkpoint.read(NAME)
        except LoadError:
            refused += 1
            continue
        if weight.shape == expected.shape:
            assert_same(weight, expected)
    assert refused
