import re
from pathlib import Path

import numpy as np
import torch

from llm.models import registry
from tests.support.engine import random_prompt
from tests.support.logits import our_logits, transformers_logits
from tests.support.models import make_small


def test_the_manuals_example_of_a_family_matches_transformers(tmp_path, monkeypatch):
    folder, tokens, ends = make_small(tmp_path, "arcee"), random_prompt(40), [1, 39, 40]
    manual = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    [source] = re.findall(r"(?s)```python\n(.*?)```", manual)
    monkeypatch.setitem(registry._FAMILIES, "arcee", None)  # So that it is removed again.
    exec(source, {})
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "torch", tokens, ends), exact, atol=1e-3)
