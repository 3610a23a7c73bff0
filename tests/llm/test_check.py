import pytest

from llm.check.report import check_model
from llm.settings import EngineSettings
from tests.support.families import VARIANTS
from tests.support.small_vocabulary import make_small_checkpoint


@pytest.mark.parametrize("variant", ["qwen3_5", pytest.param("llava", marks=pytest.mark.slow)])
def test_a_text_model_inside_a_wrapper_passes_the_check(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.check.report._speed", lambda *_: [])
    folder = make_small_checkpoint(tmp_path, **VARIANTS[variant])
    findings = check_model(EngineSettings(model=str(folder), device="cpu"))
    verdicts = {each.subject: each.passed for each in findings if each.passed is not None}
    assert verdicts == {"Batching": True, "Sampling": True, "Accuracy": True}
