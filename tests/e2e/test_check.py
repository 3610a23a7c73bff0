import subprocess
from types import SimpleNamespace

import pytest

from app.cli.check import check
from llm.backends.cpu.backend import CpuBackend, CpuGraph
from llm.backends.cpu.sampler import Sampler
from llm.backends.device import Device
from llm.check import report
from llm.check.accuracy import passages, perplexity
from llm.check.report import check_model
from llm.check.stepper import Stepper
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.models import SMOL
from tests.support.server import DEADLINE, HOTSLOT


@pytest.fixture(scope="module", autouse=True)
def machine_is_measured_once():
    """Measuring it takes seconds, and no verdict depends on the result."""
    measure, results = report.measure_limits, []

    def measure_once(*arguments):
        if not results:
            results.append(measure(*arguments))
        return results[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "measure_limits", measure_once)
        yield


@pytest.mark.cpu_backend
@pytest.mark.parametrize("model", [None, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_a_model_passes_quantized(model, small):
    command = [HOTSLOT, "check", model or small, "--quantization", "int8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok ") == 3
    assert result.stdout.count("of the machine's limit") == 2


def test_perplexity_tells_trained_weights_from_noise():
    settings = EngineSettings(model=SMOL, max_model_len=report.PASSAGE_TOKENS, device="cpu")
    loader = RunnerLoader(settings, Device())
    stepper = Stepper(loader.load(1))
    text = passages(loader.checkpoint.tokenizer(), report.PASSAGE_TOKENS)[0]
    assert 5 < perplexity(stepper.logits(text), text) < 100
    noise = SimpleNamespace(logits=lambda tokens: stepper.logits(tokens[::-1].copy()))
    assert "may be damaged" not in report._perplexity(stepper, text).text
    assert "may be damaged" in report._perplexity(noise, text).text


@pytest.mark.parametrize("backend", ["torch", "transformers", "hpu"])
def test_other_back_ends_pass_within_a_tolerance(small, backend):
    assert check(EngineSettings(device="cpu", model=str(small), backend=backend))


@pytest.mark.cpu_backend
def test_a_draft_model_that_serve_refuses_is_refused(small):
    with pytest.raises(LoadError, match=r"^draft-model /no/such/folder: "):
        check(EngineSettings(device="cpu", model=str(small), draft_model="/no/such/folder"))


@pytest.mark.cpu_backend
def test_the_report_names_the_settings_that_it_leaves_out(small, tmp_path):
    unused = {"draft_model": str(small), "prompt_cache_dir": str(tmp_path)}
    findings = check_model(EngineSettings(device="cpu", model=str(small), **unused))
    text = next(each.text for each in findings if each.subject == "Left out")
    assert text.endswith("without --draft-model and --prompt-cache-dir")


def test_small_steps_and_contexts_can_be_checked(small):
    assert check(
        EngineSettings(device="cpu", model=str(small), max_model_len=64, max_num_batched_tokens=16)
    )


@pytest.mark.parametrize(("width", "factor"), [("none", 1.5), ("int4", -1)])
def test_wrong_logits_are_a_mismatch(small, width, factor, monkeypatch, capsys):
    read = Sampler._read
    monkeypatch.setattr(Sampler, "_read", lambda self, request: factor * read(self, request))
    assert not check(EngineSettings(device="cpu", model=str(small), quantization=width))
    assert "Accuracy  MISMATCH" in capsys.readouterr().out


def test_the_least_drift_is_a_mismatch_on_cpu(small, monkeypatch, capsys):
    replay = CpuGraph.replay

    def drifting(self, batch):
        logits = replay(self, batch)
        logits += 1e-6 * len(batch.chunks)
        return logits

    monkeypatch.setattr(CpuGraph, "replay", drifting)
    assert not check(EngineSettings(device="cpu", model=str(small)))
    output = capsys.readouterr().out
    assert "Batching  MISMATCH" in output
    assert "Accuracy  ok" in output


@pytest.mark.parametrize("fault", ["masks", "order"])
def test_a_faulty_sampler_is_a_mismatch(small, fault, monkeypatch):
    sample = CpuBackend.sample

    def faulty(self, logits, plan):
        self._state.slots.sampling["is_masked"] *= fault != "masks"
        samples = plan.samples[:: -1 if fault == "order" else 1]
        return sample(self, logits, plan._replace(samples=samples))

    monkeypatch.setattr(CpuBackend, "sample", faulty)
    findings = check_model(EngineSettings(device="cpu", model=str(small)))
    assert not next(finding for finding in findings if finding.subject == "Sampling").passed
