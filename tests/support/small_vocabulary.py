"""A random model with few tokens, for tests whose time would go into logits and tokenizers."""

from tests.support.models import make_checkpoint

SMALL_VOCAB = 1000


def make_small_checkpoint(folder, **config):
    """Unlike `make_small`, it has an embedding for every token, and so takes text."""
    few_tokens = {"vocab_size": SMALL_VOCAB + 3, "tokens": SMALL_VOCAB}
    return make_checkpoint(folder, **few_tokens | config)
