"""The real models, and small random checkpoints for the shapes that they lack."""

import json
import shutil
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from llm.weights.checkpoint import Checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"
SMOL_VOCAB = 49152
SMALL_VOCAB = 300
_SHORT_TOKENIZER = 2000

# No width is a multiple of a panel, a strip or a vector.
ODD_SHAPE = {
    "hidden_size": 70,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 14,
    "vocab_size": SMOL_VOCAB + 3,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "eos_token_id": 2,
}


@cache
def folder_of(model):
    checkpoint = Checkpoint(model)
    checkpoint.fetch_weights()
    return checkpoint.folder


def copy_tokenizer(folder, tokens=SMOL_VOCAB):
    """Keeps the first `tokens` of SmolLM2's. The first 252 hold its bytes and special tokens."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(folder_of(SMOL) / name, folder / name)
    if tokens < SMOL_VOCAB:
        (folder / "tokenizer.json").write_text(_shortened_tokenizer(tokens))


@cache
def _shortened_tokenizer(tokens):
    whole = json.loads((folder_of(SMOL) / "tokenizer.json").read_text())
    bpe = whole["model"]
    vocab = {text: token for text, token in bpe["vocab"].items() if token < tokens}
    merges = [
        pair for pair in bpe["merges"] if {*pair.split(), pair.replace(" ", "")} <= vocab.keys()
    ]
    return json.dumps(whole | {"model": bpe | {"vocab": vocab, "merges": merges}})


def make_checkpoint(
    folder,
    model_type="llama",
    *,
    shard_size="1GB",
    edit=None,
    wrapper=None,
    tokens=SMOL_VOCAB,
    **config,
):
    """Random bf16 weights, with the first `tokens` of SmolLM2's tokenizer.

    `wrapper` is a multimodal model's config.
    """
    torch.manual_seed(0)
    text = deepcopy({"model_type": model_type} | ODD_SHAPE | config)
    if wrapper:
        whole = AutoConfig.for_model(**deepcopy(wrapper), text_config=text)
        model = AutoModelForImageTextToText.from_config(whole)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which hides faults.
                parameter += 0.3 * torch.randn_like(parameter)
        if edit:
            edit(model)
    for tensor in model.state_dict(keep_vars=True).values():  # Not Llama 4's complex buffer.
        tensor.data = tensor.data.bfloat16()
    model.save_pretrained(folder, max_shard_size=shard_size)
    copy_tokenizer(Path(folder), tokens)
    return Path(folder)


def make_small(folder, model_type="llama", **config):
    """With few logits and a short tokenizer, it is quick to make, load and run.

    It takes token ids, not text: its tokenizer has more tokens than it has embeddings.
    """
    config = {"vocab_size": SMALL_VOCAB} | config
    tokens = max(config["vocab_size"], _SHORT_TOKENIZER)
    return make_checkpoint(folder, model_type, tokens=tokens, **config)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
