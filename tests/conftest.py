import gc
import os
from pathlib import Path

# The tests use no card, even where there is one. Triton reads its variable on import.
os.environ.setdefault("HOTSLOT_DEVICE", "cpu")
os.environ["TRITON_INTERPRET"] = "1"
# Two workers share the cores, so torch's threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
from hypothesis import settings

from llm.hardware import collect_garbage_less_often

collect_garbage_less_often()
pytest.register_assert_rewrite("tests.support.server", "tests.support.protocol")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Puts the folders with the longest files first, so that both workers finish together."""
    order = {"replicas": 0, "e2e": 1, "docs": 2, "llm": 3}
    tests = Path(__file__).parent
    items.sort(key=lambda item: order.get(item.path.relative_to(tests).parts[0], len(order)))


def pytest_collection_finish():
    """Takes the libraries' objects out of every later garbage collection, as a server does."""
    gc.freeze()


# The fixtures import torch only when used, since xdist's controller also loads this file.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Like `tiny`, but with 1,000 tokens, so that a server starts sooner."""
    from tests.support.small_vocabulary import make_small_checkpoint

    return make_small_checkpoint(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def tiny_experts(tmp_path_factory):
    from tests.support.models import make_checkpoint

    config = {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 100}
    return make_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral", **config)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    from tests.support.models import SMOL, folder_of

    return AutoTokenizer.from_pretrained(folder_of(SMOL))
