"""A random model with few tokens, for tests whose time would go into logits and tokenizers."""

import json

from tests.support.models import edit_json, make_checkpoint

SMALL_VOCAB = 1000


def make_small_checkpoint(folder, **config):
    """Keeps the first of SmolLM2's tokens, which include its bytes and its special tokens."""
    make_checkpoint(folder, **{"vocab_size": SMALL_VOCAB + 3} | config)
    path = folder / "tokenizer.json"
    bpe = json.loads(path.read_text())["model"]
    vocab = {text: token for text, token in bpe["vocab"].items() if token < SMALL_VOCAB}
    merges = [
        pair for pair in bpe["merges"] if {*pair.split(), pair.replace(" ", "")} <= vocab.keys()
    ]
    edit_json(path, model=bpe | {"vocab": vocab, "merges": merges})
    return folder
