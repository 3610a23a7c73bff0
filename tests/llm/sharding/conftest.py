from functools import cache

import pytest

from tests.support.families import REAL_SHAPES, VARIANTS
from tests.support.models import make_small

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 72}
SHARDABLE = REAL_SHAPES | {
    name: VARIANTS[name] | FOUR_HEADS
    for name in ("biases", "tied", "phi3", "mixtral", "granite_moe", "gemma2", "gemma4_shared_kv")
}


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return cache(lambda name: make_small(tmp_path_factory.mktemp(name), **SHARDABLE[name]))
