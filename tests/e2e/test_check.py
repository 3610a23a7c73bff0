import subprocess

import pytest

from app.cli.check import check
from llm.backends.cpu.backend import CpuBackend, CpuGraph
from llm.check.report import check_model
from llm.settings import EngineSettings
from tests.support.models import SMOL
from tests.support.server import DEADLINE, HOTSLOT


@pytest.mark.cpu_backend
@pytest.mark.parametrize("model", [None, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_a_model_passes_quantized(model, tiny):
    command = [HOTSLOT, "check", model or tiny, "--quantization", "int8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok ") == 3
    assert result.stdout.count("of the machine's limit") == 2


@pytest.mark.parametrize("backend", ["torch", "transformers", "hpu"])
def test_other_back_ends_pass_within_a_tolerance(tiny, backend):
    assert check(EngineSettings(device="cpu", model=str(tiny), backend=backend))


def test_small_steps_and_contexts_can_be_checked(tiny):
    assert check(
        EngineSettings(device="cpu", model=str(tiny), max_model_len=64, max_num_batched_tokens=16)
    )


@pytest.mark.parametrize(("width", "factor"), [("none", 1.5), ("int4", -1)])
def test_wrong_logits_are_a_mismatch(tiny, width, factor, monkeypatch, capsys):
    monkeypatch.setattr(CpuBackend, "view", lambda self, logits, index: factor * logits[index])
    assert not check(EngineSettings(device="cpu", model=str(tiny), quantization=width))
    assert "Accuracy  MISMATCH" in capsys.readouterr().out


def test_the_least_drift_is_a_mismatch_on_cpu(tiny, monkeypatch, capsys):
    replay = CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda self, p: replay(self, p) + 1e-6 * len(p.chunks))
    assert not check(EngineSettings(device="cpu", model=str(tiny)))
    report = capsys.readouterr().out
    assert "Batching  MISMATCH" in report
    assert "Accuracy  ok" in report


@pytest.mark.parametrize("fault", ["masks", "order"])
def test_a_faulty_sampler_is_a_mismatch(tiny, fault, monkeypatch):
    sample = CpuBackend.sample

    def faulty(self, logits, picks):
        self._state.rows.sampling["is_masked"] *= fault != "masks"
        return sample(self, logits, picks[:: -1 if fault == "order" else 1])

    monkeypatch.setattr(CpuBackend, "sample", faulty)
    findings = check_model(EngineSettings(device="cpu", model=str(tiny)))
    assert not next(finding for finding in findings if finding.subject == "Sampling").passed
