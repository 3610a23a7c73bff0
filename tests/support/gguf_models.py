"""Writes a small checkpoint as a GGUF file, in the way that llama.cpp's converter would.

The tensors' names come from the `gguf` package. `run_converter.py` runs the converter itself.
"""

import json
import re
from collections import defaultdict
from functools import cache
from itertools import cycle

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import draw_like_trained
from tests.support.models import make_checkpoint, make_small

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen35moe",
    "granite": "granite",
    "granitemoehybrid": "granitehybrid",
    "gemma3_text": "gemma3",
    "deepseek_v3": "deepseek2",
}
# Every matrix can be quantized in blocks of 32.
BLOCK_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "expert_count"),
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "v_head_dim": "attention.value_length_mla",
    **dict.fromkeys(("mamba_n_heads", "linear_num_value_heads"), "ssm.time_step_rank"),
    **dict.fromkeys(("mamba_n_groups", "linear_num_key_heads"), "ssm.group_count"),
    **dict.fromkeys(("mamba_d_state", "linear_key_head_dim"), "ssm.state_size"),
    **dict.fromkeys(("mamba_d_conv", "linear_conv_kernel_dim"), "ssm.conv_kernel"),
}


def make_gguf(path, model_type="llama", tensor_type="Q8_0", **config):
    """A servable random model with SmolLM2's tokenizer. Its checkpoint is left in `path.stem`."""
    folder = make_checkpoint(path.with_suffix(""), model_type, **BLOCK_SHAPE | config)
    return write_model(path, *convert(folder), tensor_type)


def make_random_gguf(folder, tensor_types):
    """A small Qwen3 of random blocks, whose matrices take the types in turn.

    Returns its file. `folder` is left with what the `gguf` package dequantizes from it, in float32.
    """
    widths = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    make_small(folder, "qwen3", **BLOCK_SHAPE | widths, edit=draw_like_trained)
    (metadata, _), plain = convert(folder), load_file(folder / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, metadata["qwen3.block_count"])
    writer = _writer(path := folder.with_suffix(".gguf"), metadata)
    kinds, rng = cycle(tensor_types), np.random.default_rng(0)
    for name, tensor in sorted(plain.items()):
        kind = gguf.GGMLQuantizationType[next(kinds) if tensor.ndim == 2 else "F32"]
        if gguf.GGML_QUANT_SIZES[kind][0] == 1:  # The noise is more than bfloat16 holds.
            noise = rng.normal(0, 1e-3, tensor.shape).astype(np.float32)
            stored = gguf.quantize(tensor.float().numpy() + noise, kind)
        else:
            count = tensor.shape[1] // gguf.GGML_QUANT_SIZES[kind][0]
            stored = rng.choice(_moderate_blocks(kind), (len(tensor), count)).reshape(
                len(tensor), -1
            )
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
        plain[name] = torch.tensor(gguf.dequantize(stored, kind))
    _finish(writer)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    return path


@cache
def _moderate_blocks(kind):
    """Random bytes are a block of any type. These are the ones with weights of a usual size."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (10_000, block_bytes), np.uint8)
    if kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"):  # Two random halves are seldom small.
        start = 80 if kind.name == "Q2_K" else 0
        blocks[:, start + 1 : start + 4 : 2] &= 0b1010_1111
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks, kind).reshape(-1, size)
        spread = np.sqrt(np.square(weights).mean(axis=1))
    chosen = blocks[(spread > 0.02) & (spread < 0.12)]
    assert len(chosen) > 50
    return chosen


def exact_in_q8_0(model):
    """An `edit` after which Q8_0 rounds nothing, even if a matrix is transposed first."""
    draw_like_trained(model)
    for tensor in model.state_dict().values():
        if tensor.ndim > 1 and min(tensor.shape[-2:]) > 1:
            step = 2.0 ** (tensor.std() / 40).log2().round()
            codes = (tensor / step).round().clamp(-127, 127)
            rows, columns = map(torch.arange, tensor.shape[-2:])
            is_largest = (rows[:, None] + columns) % 32 == 0  # One in each block.
            tensor.copy_(step * codes.where(~is_largest, torch.tensor(127.0).copysign(codes)))


def convert(folder):
    """The metadata and the tensors, which a test may change before `write_model`."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    metadata = {f"{architecture}.{key}": value for key, value in _hyperparameters(config).items()}
    metadata = {"general.architecture": architecture} | metadata | _tokenizer(folder, config)
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, tensors = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    for name, tensor in _stacked(load_file(folder / "model.safetensors")).items():
        for new_name, values in _converted(config, name, tensor.float()).items():
            tensors[names.get_name(new_name, (".weight", ".bias")) or new_name] = values
    return metadata, tensors


def write_model(path, metadata, tensors, tensor_type="F32", **writer_options):
    """As in llama.cpp, small tensors, routers and convolutions stay in float32."""
    writer = _writer(path, metadata, **writer_options)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[tensor_type]
        is_small = tensor.ndim == 1 or re.search(r"norm|conv1d|gate_inp|bias|ssm_[ad]$", name)
        if is_small or tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
    _finish(writer)
    return path


def _writer(path, metadata, **options):
    writer = gguf.GGUFWriter(path, "unset", **options)
    del writer.kv_data[0]["general.architecture"]
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_long = type(value) is int and abs(value) >= 2**31
        writer.add_key_value(key, value, gguf.GGUFValueType.INT64 if is_long else kind)
    return writer


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _hyperparameters(config):
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if original := rope.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = original
    match config["model_type"]:
        case "gemma3_text":
            slides = [kind == "sliding_attention" for kind in config["layer_types"]]
            keys["attention.sliding_window_pattern"] = slides
        case "granitemoehybrid":
            keys["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
            keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
        case "qwen3_5_moe_text":
            heads = config["linear_num_value_heads"]
            keys["ssm.inner_size"] = heads * config["linear_value_head_dim"]
        case "deepseek_v3":
            width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
            keys["attention.key_length_mla"] = width
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.get("mscale_all_dim", 0)
    return keys


def _tokenizer(folder, config):
    whole = json.loads((folder / "tokenizer.json").read_text())
    size, kinds = config["vocab_size"], gguf.TokenType
    known = sorted(whole["model"]["vocab"], key=whole["model"]["vocab"].get)[:size]
    special, kept = {each["content"] for each in whole["added_tokens"]}, set(known)
    merges = [
        each if isinstance(each, str) else " ".join(each) for each in whole["model"]["merges"]
    ]
    types = [kinds.CONTROL if token in special else kinds.NORMAL for token in known]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": known + [f"[PAD{index}]" for index in range(len(known), size)],
        "tokenizer.ggml.token_type": list(map(int, types + [kinds.UNUSED] * (size - len(known)))),
        "tokenizer.ggml.merges": [each for each in merges if each.replace(" ", "") in kept],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }


def _stacked(tensors):
    result, stacks = {}, defaultdict(dict)
    for name, tensor in tensors.items():
        name = name.replace("language_model.", "")
        if match := re.fullmatch(r"(.*)\.(\w+)\.experts\.(\d+)\.(.*)", name):
            layer, block, expert, module = match.groups()
            if block == "block_sparse_moe":
                layer, block = layer.removeprefix("model."), "feed_forward"
            stacks[f"{layer}.{block}.experts.{module}"][int(expert)] = tensor
        else:
            result[name] = tensor
    for name, experts in stacks.items():
        result[name] = torch.stack([experts[index] for index in range(len(experts))])
    return result


def _converted(config, name, tensor):
    """The tensors that one becomes, under names that are GGUF's or that its name map knows."""
    model_type = config["model_type"]
    block = "blk." + "".join(re.findall(r"\.(\d+)\.", name)[:1])
    if re.match("llama|mixtral|granite", model_type) and re.search(r"\.[qk]_proj\.", name):
        halves = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2))
        tensor = halves.transpose(1, 2).reshape(tensor.shape)
    if re.match("gemma3|qwen3_5", model_type) and re.search(r"(?<!attn\.)norm\.weight", name):
        tensor = tensor + 1
    if ".linear_attn." in name:
        tensor = _with_value_heads_in_turns(config, name.split(".")[4], tensor)
    if name.endswith("conv1d.weight"):
        tensor = tensor[:, 0]
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    if name.endswith(("mamba.A_log", "mamba.D")):
        tensor = tensor[:, None]
    if name.endswith("mamba.norm.weight"):
        tensor = tensor.view(config["mamba_n_groups"], -1)
    if name.endswith("input_linear.weight"):
        kind = "shexp" if "shared_mlp" in name else "exps"
        names = (f"{block}.ffn_{part}_{kind}.weight" for part in ("gate", "up"))
        return dict(zip(names, tensor.chunk(2, dim=-2), strict=True))
    if name.endswith("experts.gate_up_proj"):
        return {f"{block}.ffn_gate_up_exps.weight": tensor}
    if name.endswith("kv_b_proj.weight"):
        by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
        keys, values = by_head.split([config["qk_nope_head_dim"], config["v_head_dim"]], dim=1)
        return {f"{block}.attn_k_b.weight": keys.mT, f"{block}.attn_v_b.weight": values}
    name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
    return {name + (".weight" if name.endswith("experts.down_proj") else ""): tensor}


def _with_value_heads_in_turns(config, module, tensor):
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    if module == "norm":
        return tensor
    if module == "out_proj":
        return _with_value_heads_in_turns(config, "in_proj_z", tensor.T).T
    has_keys = module in ("in_proj_qkv", "conv1d")
    start = 2 * key_heads * config["linear_key_head_dim"] if has_keys else 0
    by_head, turns = tensor[start:].chunk(heads), heads // key_heads
    return torch.cat([tensor[:start], *(each for i in range(turns) for each in by_head[i::turns])])
