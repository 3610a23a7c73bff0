"""What can be read from the Dockerfile without a Docker engine."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.packages

CHECKOUT = Path(__file__).parents[2]


def instructions(target):
    """The stage's own, after those of the stages that it is built on."""
    text = (CHECKOUT / "Dockerfile").read_text()
    stage = re.search(rf"^FROM (\S+) AS {re.escape(target)}\n(.*?)(?=^FROM |\Z)", text, re.M | re.S)
    return instructions(stage[1]) + stage[2] if stage else ""


@pytest.mark.parametrize("target", ["cpu", "cuda", "gaudi", "ray"])
def test_the_model_cache_is_a_volume(target):
    text = instructions(target)
    [cache] = re.findall(r"^ENV .*\bHF_HOME=(\S+)", text, re.M)
    assert cache in re.findall(r"^VOLUME (\S+)", text, re.M)
