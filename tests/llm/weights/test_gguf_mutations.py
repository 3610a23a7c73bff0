"""Whatever happens to a GGUF file's header, the load ends soon, in one line or in a model."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.gguf_models import make_gguf
from tests.support.models import SMALL_VOCAB


@pytest.mark.parametrize("count", [150, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_mutated_header_is_refused_or_loads_correctly(tmp_path, count):
    file = make_gguf(tmp_path / "model.gguf", vocab_size=SMALL_VOCAB)
    command = [sys.executable, "-m", "tests.support.mutate_header", file, str(count)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60 + count)
    outcomes = list(map(json.loads, result.stdout.splitlines()))
    assert len(outcomes) == count, f"Seed {len(outcomes)}: {result.stderr[-3000:]}"
    refusals = [each["refusal"] for each in outcomes if each["refusal"]]
    assert 0 < len(refusals) < count
    assert not [each for each in refusals if not re.fullmatch(r".{10,600}", each)]
    assert not [each for each in refusals if re.search("memory|allocate", each)]
    assert not [each for each in outcomes if each["cpu_s"] > 20 or each["grown_mb"] > 500]
