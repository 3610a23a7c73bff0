import pytest

from tests.support.adapters import make_adapter
from tests.support.families import VARIANTS
from tests.support.models import make_small

# Between them, these have every option that is served, and ranks that fill no vector or several.
OPTIONS = {
    "plain": {},
    "patterns": {
        "use_rslora": True,
        "r": 20,
        "rank_pattern": {"v_proj": 3, r"layers\.1\.mlp\.up_proj": 33},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 40, "down_proj": 2.5},
    },
    "dora": {"use_dora": True, "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"]},
    "head": {"target_modules": ["lm_head", "k_proj"], "r": 1},
}


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("base"), **VARIANTS["biases"])


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    return {
        name: str(make_adapter(base, tmp_path_factory.mktemp(name), seed, **options))
        for seed, (name, options) in enumerate(OPTIONS.items())
    }
