"""Writes random weights in the shape of Llama 3.2 3B, with SmolLM2's vocabulary."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import SMOL
from llm.weights.checkpoint import Checkpoint

SHAPE = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=28)
    flags = parser.parse_args()
    smol = Checkpoint(SMOL)
    shutil.copytree(smol.folder, flags.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = smol.read_json("config.json") | SHAPE | {"num_hidden_layers": flags.layers}
    (flags.folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**config))
    weights = {
        name: (torch.randn(p.shape) / 50 if p.ndim > 1 else torch.ones(p.shape)).bfloat16()
        for name, p in model.named_parameters()
    }
    save_file(weights, flags.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
