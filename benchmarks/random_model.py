"""Writes random weights in the shape of a real model, with SmolLM2's tokenizer."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import SMOL
from llm.weights.checkpoint import Checkpoint

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-3b": {
        "model_type": "llama",
        "num_hidden_layers": 28,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "vocab_size": 49152,  # SmolLM2's, so that every engine can decode what it writes.
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    # Three of its 32 layers, with SmolLM2's vocabulary.
    "llama-3.1-8b": {
        "model_type": "llama",
        "num_hidden_layers": 3,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
    # Four of its 24 layers. All else is transformers' default for the architecture.
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
}
# A seventh of its layers and of its vocabulary, so that the output matrix keeps its share.
SHAPES["llama-3.2-3b-short"] = SHAPES["llama-3.2-3b"] | {
    "num_hidden_layers": 4,
    "vocab_size": 18336,
}


def write_random_model(folder: Path, shape: dict[str, Any]) -> None:
    smol = Checkpoint(SMOL)
    shutil.copytree(smol.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    _shorten_vocabulary(folder / "tokenizer.json", shape.get("vocab_size", sys.maxsize))
    config = AutoConfig.for_model(**shape, bos_token_id=1, eos_token_id=2, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    torch.manual_seed(0)
    weights = {name: _draw(name, each.shape) for name, each in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _shorten_vocabulary(path: Path, size: int) -> None:
    tokenizer = json.loads(path.read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < size}
    bpe["merges"] = [pair for pair in bpe["merges"] if pair.replace(" ", "") in bpe["vocab"]]
    path.write_text(json.dumps(tokenizer))


def _draw(name: str, shape: torch.Size) -> torch.Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16)
    return values.fill_(1) if "norm" in name else values.uniform_(-0.035, 0.035)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-3b")
    parser.add_argument("--layers", type=int, help="Default: the shape's own.")
    flags = parser.parse_args()
    layers = {"num_hidden_layers": flags.layers} if flags.layers else {}
    write_random_model(flags.folder, SHAPES[flags.shape] | layers)


if __name__ == "__main__":
    main()
