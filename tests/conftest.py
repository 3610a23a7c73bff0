import os

# The tests use no card, even where there is one. Triton reads its variable on import.
os.environ.setdefault("HOTSLOT_DEVICE", "cpu")
os.environ["TRITON_INTERPRET"] = "1"
# Two workers share the cores, so torch's threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
from hypothesis import settings
from transformers import AutoTokenizer

from tests.support.models import SMOL, folder_of, make_checkpoint

pytest.register_assert_rewrite("tests.support.server", "tests.support.protocol")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_experts(tmp_path_factory):
    config = {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 100}
    return make_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral", **config)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(folder_of(SMOL))
