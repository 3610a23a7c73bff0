"""Writes a Llama-architecture checkpoint as a bf16 GGUF file: to_gguf.py FOLDER TARGET

Runs in the peers' environment.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
tokenizer = json.loads((folder / "tokenizer.json").read_text())
heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

out = gguf.GGUFWriter(sys.argv[2], "llama")
out.add_block_count(config["num_hidden_layers"])
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_head_count(heads)
out.add_head_count_kv(kv_heads)
out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
out.add_rope_dimension_count(config["hidden_size"] // heads)
out.add_layer_norm_rms_eps(config["rms_norm_eps"])
out.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)

vocab = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
special = {token["id"] for token in tokenizer["added_tokens"]}
kinds = gguf.TokenType
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list(vocab)
out.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocab))])
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)
out.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weight in load_file(folder / "model.safetensors").items():
    # llama.cpp rotates adjacent pairs; the checkpoint rotates the two halves of a head.
    if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
        weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2).contiguous()
    target = names.get_name(name, try_suffixes=(".weight",))
    if weight.ndim == 1:
        out.add_tensor(target, weight.float().numpy())
    else:
        out.add_tensor(
            target, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
        )

out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
