"""Writes quantized safetensors as each format's own tools do, and shares no code with the reader.

A packer takes a weight's name and its shape, [..., output, input], and draws codes and scales at
random. It returns the stored tensors, and in float64 the weight that they stand for.
"""

import json
import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
WHOLE = 1 << 30  # As a tile's size, all of the outputs or inputs.


class Scheme(NamedTuple):
    config: dict
    pack: Callable
    side_file: str | None = None  # Holds the config, in place of config.json.


def words(numbers, bits):
    """Packs each row into int32, from the lowest bit up."""
    stream = (numbers.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(numbers), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    packed = (stream.reshape(len(numbers), -1, 32) << np.arange(32)).sum(-1)
    return torch.from_numpy(packed.astype(np.uint32).view(np.int32))


def nibbles(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def tiled(values, shape, tile):
    rows, columns = (torch.arange(size) // n for size, n in zip(shape[-2:], tile, strict=True))
    return values.double()[..., rows, :][..., columns]


def draw_scales(shape, tile, typical_code, dtype):
    """They give the weights the size that a trained model's have."""
    counts = [math.ceil(size / n) for size, n in zip(shape[-2:], tile, strict=True)]
    scales = (0.5 + torch.rand(*shape[:-2], *counts)) / typical_code / shape[-1] ** 0.5
    return scales.to(dtype)


def draw_integers(shape, bits, tile, symmetric, shuffled=False, dtype=torch.float16):
    """Unsigned codes, zero points, scales, each input's group, and the weight."""
    codes = torch.randint(2**bits, shape)
    scales = draw_scales(shape, tile, 2**bits / 3, dtype)
    zeros = torch.randint(2**bits, scales.shape)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    groups = (torch.randperm if shuffled else torch.arange)(shape[1]) // tile[1]
    rows = torch.arange(shape[0]) // tile[0]
    weight = (codes - zeros[rows][:, groups]) * scales.double()[rows][:, groups]
    return codes, zeros, scales, groups.int(), weight


def awq(group=128, symmetric=False):
    def interleaved(numbers):
        return words(numbers.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def pack(name, shape):
        codes, zeros, scales, _, weight = draw_integers(shape, 4, (1, group), symmetric)
        tensors = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return {name.removesuffix("weight") + key: x for key, x in tensors.items()}, weight

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Scheme(config | {"zero_point": not symmetric}, pack)


def gptq(bits=4, group=128, symmetric=True, shuffled=False, version=1):
    def pack(name, shape):
        tile = (1, WHOLE if group == -1 else group)
        codes, zeros, scales, groups, weight = draw_integers(shape, bits, tile, symmetric, shuffled)
        stored_zeros = (zeros - 1) % 2**bits if version == 1 else zeros
        tensors = {
            "qweight": words(codes, bits).T,
            "qzeros": words(stored_zeros.T, bits),
            "scales": scales.T,
            "g_idx": groups,
        }
        return {name.removesuffix("weight") + key: x for key, x in tensors.items()}, weight

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    config |= {"desc_act": shuffled} | ({"checkpoint_format": "gptq_v2"} if version == 2 else {})
    return Scheme(config, pack)


def auto_round(scheme, packing):
    def pack(name, shape):
        tensors, weight = scheme.pack(name, shape)
        return {key: x for key, x in tensors.items() if not key.endswith("g_idx")}, weight

    config = {key: scheme.config[key] for key in ("bits", "group_size")}
    config |= {"quant_method": "auto-round", "data_type": "int", "packing_format": packing}
    return Scheme(config | {"sym": scheme.config.get("sym", False)}, pack)


def compressed(layout, pack, **weights):
    group = {"targets": ["Linear"], "weights": weights, "format": layout}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return Scheme(config | {"config_groups": {"group_0": group}}, pack)


def strategy(tile):
    if tile[1] == WHOLE:
        return {"strategy": "tensor" if tile[0] == WHOLE else "channel"}
    if tile[0] == 1:
        return {"strategy": "group", "group_size": tile[1]}
    return {"strategy": "block", "block_structure": list(tile)}


def compressed_int(bits=4, tile=(1, 128), symmetric=True, shuffled=False, packed=True):
    def pack(name, shape):
        drawn = draw_integers(shape, bits, tile, symmetric, shuffled, torch.bfloat16)
        (codes, zeros, scales, groups, weight), half = drawn, 2 ** (bits - 1)
        is_per_tensor = tile[0] == WHOLE
        tensors = {"_scale": scales.flatten() if is_per_tensor else scales}
        if packed:
            tensors |= {"_packed": words(codes, bits), "_shape": torch.tensor(shape)}
        else:
            tensors[""] = (codes - half).to(torch.int8)
        if not symmetric and packed and not is_per_tensor:
            tensors["_zero_point"] = words(zeros.T, bits).T
        elif not symmetric:
            tensors["_zero_point"] = (zeros - half).to(torch.int8).view_as(tensors["_scale"])
        if shuffled:
            tensors["_g_idx"] = groups
        return {name + key: x for key, x in tensors.items()}, weight

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric} | strategy(tile)
    layout = "pack-quantized" if packed else "int-quantized"
    return compressed(layout, pack, **weights, actorder="group" if shuffled else None)


def fp8_packer(tile, suffix, dtype=torch.float32, activations=None):
    def pack(name, shape):
        codes = (64 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
        scales = draw_scales(shape, tile, 64, E8M0 if dtype == torch.uint8 else dtype)
        weight = codes.double() * tiled(scales, shape, tile)
        scales = scales.reshape(shape[:-2]) if tile[0] == WHOLE else scales
        tensors = {name: codes, name + suffix: scales.view(dtype)}
        if activations:
            tensors[name.removesuffix("weight") + activations] = torch.tensor(0.1)
        return tensors, weight

    return pack


def fp8(tile=(128, 128), dtype=torch.float32):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": tile}
    return Scheme(config, fp8_packer(tile, "_scale_inv", dtype))


def compressed_fp8(tile, dtype=torch.bfloat16):
    layout = "mxfp8-quantized" if dtype == torch.uint8 else "float-quantized"
    weights = {"num_bits": 8, "type": "float", "scale_dtype": str(dtype)} | strategy(tile)
    return compressed(layout, fp8_packer(tile, "_scale", dtype), **weights)


def draw_mxfp4(shape):
    codes = torch.randint(16, shape)
    exponents = torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    weight = E2M1[codes] * tiled(2.0 ** (exponents - 127), shape, (1, 32))
    return nibbles(codes), exponents.to(torch.uint8), weight


def pack_gpt_oss(name, shape):
    data, exponents, weight = draw_mxfp4(shape)
    return {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}, weight


def pack_compressed_mxfp4(name, shape):
    data, exponents, weight = draw_mxfp4(shape)
    return {f"{name}_packed": data, f"{name}_scale": exponents}, weight


def draw_nvfp4(shape):
    codes, scales = torch.randint(16, shape), draw_scales(shape, (1, 16), 3e-4, E4M3)
    return nibbles(codes), scales, E2M1[codes] * tiled(scales, shape, (1, 16))


def pack_compressed_nvfp4(name, shape):
    (data, scales, weight), divisor = draw_nvfp4(shape), 1e4 * (1 + torch.rand(1))
    tensors = {"weight_packed": data, "weight_scale": scales, "weight_global_scale": divisor}
    tensors["input_global_scale"] = torch.ones(1)
    return {name.removesuffix("weight") + key: x for key, x in tensors.items()}, weight / divisor


def pack_modelopt_nvfp4(name, shape):
    (data, scales, weight), factor = draw_nvfp4(shape), 1e-4 * (1 + torch.rand(()))
    tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": factor}
    tensors["input_scale"] = torch.ones(())
    return {name.removesuffix("weight") + key: x for key, x in tensors.items()}, weight * factor


def modelopt(algorithm, pack):
    config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    whole = {"producer": {"name": "modelopt"}, "quantization": config}
    return Scheme(whole, pack, "hf_quant_config.json")


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


FP4 = {"num_bits": 4, "type": "float"}
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
SCHEMES = {
    "awq": awq(),
    "awq_32": awq(32),
    "awq_side_file": Scheme(
        {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, awq(64).pack, "quant_config.json"
    ),
    "gptq": gptq(),
    "gptq_zeros": gptq(symmetric=False),
    "gptq_v2": gptq(group=32, symmetric=False, version=2),
    "gptq_act_order": gptq(group=64, symmetric=False, shuffled=True),
    "gptq_channels": gptq(group=-1),
    "gptq_2": gptq(2, 16, symmetric=False, shuffled=True),
    "gptq_3": gptq(3, 64, symmetric=False, shuffled=True),
    "gptq_8": gptq(8, symmetric=False, shuffled=True),
    "gptq_8_symmetric": gptq(8),
    "gptq_side_file": Scheme(
        without(gptq().config, "quant_method"), gptq().pack, "quantize_config.json"
    ),
    "auto_round_gptq": auto_round(gptq(), "auto_round:auto_gptq"),
    "auto_round_awq": auto_round(awq(), "auto_round:auto_awq"),
    "auto_round_own": auto_round(gptq(2, 32, symmetric=False, version=2), "auto_round"),
    "compressed_int4": compressed_int(),
    "compressed_int4_zeros": compressed_int(tile=(1, 32), symmetric=False),
    "compressed_int4_act_order": compressed_int(symmetric=False, shuffled=True),
    "compressed_int4_tensor": compressed_int(tile=PER_TENSOR, symmetric=False),
    "compressed_int3": compressed_int(3, symmetric=False),
    "compressed_int5": compressed_int(5),
    "compressed_int6": compressed_int(6),
    "compressed_int8_packed": compressed_int(8, PER_CHANNEL, symmetric=False),
    "compressed_int8": compressed_int(8, PER_CHANNEL, packed=False),
    "compressed_int8_zeros": compressed_int(8, symmetric=False, packed=False),
    "compressed_int8_act_order": compressed_int(8, shuffled=True, packed=False),
    "compressed_fp8_tensor": compressed_fp8(PER_TENSOR),
    "compressed_fp8_channels": compressed_fp8(PER_CHANNEL),
    "compressed_fp8_blocks": compressed_fp8((128, 128)),
    "compressed_mxfp8": compressed_fp8((1, 32), torch.uint8),
    "compressed_mxfp4": compressed(
        "mxfp4-pack-quantized",
        pack_compressed_mxfp4,
        **FP4 | strategy((1, 32)),
        scale_dtype="torch.uint8",
    ),
    "compressed_nvfp4": compressed(
        "nvfp4-pack-quantized", pack_compressed_nvfp4, **FP4, strategy="tensor_group", group_size=16
    ),
    "fp8": fp8(),
    "fp8_ue8m0": fp8(dtype=E8M0),
    "fp8_ue8m0_bytes": fp8(dtype=torch.uint8),
    "fp8_tensor": Scheme(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        fp8_packer(PER_TENSOR, "_scale_inv", torch.bfloat16, "activation_scale"),
    ),
    "fp8_auto_fp8": Scheme(
        {"quant_method": "fp8"}, fp8_packer(PER_TENSOR, "_scale", activations="input_scale")
    ),
    "fbgemm_fp8": Scheme({"quant_method": "fbgemm_fp8"}, fp8_packer(PER_CHANNEL, "_scale")),
    "mxfp4": Scheme({"quant_method": "mxfp4"}, pack_gpt_oss),
    "modelopt_fp8": modelopt("FP8", fp8_packer(PER_TENSOR, "_scale", activations="input_scale")),
    "modelopt_nvfp4": modelopt("NVFP4", pack_modelopt_nvfp4),
}


def write_folder(folder, scheme, tensors, config=None):
    """`config` is the rest of config.json."""
    folder.mkdir(exist_ok=True)
    config = config or {}
    if scheme.side_file:
        (folder / scheme.side_file).write_text(json.dumps(scheme.config))
    else:
        config = config | {"quantization_config": scheme.config}
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    return folder


def is_projection(name):
    return ".layers." in name and name.endswith(
        ("proj.weight", "w1.weight", "w2.weight", "w3.weight")
    )


def quantize_model(original, folder, scheme, is_chosen=is_projection, is_transposed=False):
    """Returns a quantized copy of a checkpoint, and a float32 one that has the same weights.

    With `is_transposed`, the original's stacks have their outputs last, as FP8's then do too.
    """
    torch.manual_seed(0)
    plain = load_file(original / "model.safetensors")
    stored = dict(plain)
    for name in filter(is_chosen, list(plain)):
        turns = is_transposed and plain[name].ndim == 3
        shape = (stored.pop(name).mT if turns else stored.pop(name)).shape
        tensors, weight = scheme.pack(name, tuple(shape))
        if turns and name in tensors:
            tensors = {key: x.mT if x.ndim == 3 else x for key, x in tensors.items()}
        stored |= tensors
        plain[name] = weight.mT if turns else weight
    quantized, reference = (shutil.copytree(original, folder / x) for x in ("quantized", "plain"))
    write_folder(quantized, scheme, stored, json.loads((original / "config.json").read_text()))
    floats = {name: tensor.float().contiguous() for name, tensor in plain.items()}
    save_file(floats, reference / "model.safetensors", {"format": "pt"})
    return quantized, reference
