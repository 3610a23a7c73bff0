import os
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from packaging.requirements import Requirement

from llm.backends.find_device import find_device
from llm.errors import LoadError
from llm.settings import EngineSettings
from tests.support.cards.gaudi import Gaudi
from tests.support.cards.nvidia import Nvidia
from tests.support.server import DEADLINE, HOTSLOT


def kind(**settings):
    return find_device(EngineSettings(**settings)).kind


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setitem(sys.modules, "habana_frameworks", None)


def test_auto_picks_the_best_device_and_says_which(monkeypatch, caplog):
    caplog.set_level("INFO")
    assert kind() == "cpu"
    Nvidia().install(monkeypatch)
    assert (kind(), kind(backend="torch"), kind(backend="cpu")) == ("cuda", "cuda", "cpu")
    Gaudi(1, is_lazy=True).install(monkeypatch)
    assert (kind(), kind(device="cpu", backend="hpu")) == ("hpu", "cpu")
    assert "Device: cuda, H100" in caplog.text


def test_a_card_that_cannot_work_is_passed_over_aloud(monkeypatch, caplog):
    Nvidia(capability=(7, 5)).install(monkeypatch)
    assert kind() == "cpu"
    assert "Ampere" in caplog.text


def test_an_absent_device_names_what_to_install(monkeypatch):
    def refusal(device):
        with pytest.raises(LoadError, match=f"^the device {device} [^\n]*$") as raised:
            kind(device=device)
        return str(raised.value)

    assert "gaudi extra" in refusal("hpu")
    assert "CUDA build of torch" in refusal("cuda")
    Gaudi(1, is_lazy=True).install(monkeypatch)
    sys.modules["habana_frameworks.torch"].hpu.is_available = lambda: False
    assert "Gaudi driver" in refusal("hpu")
    sys.modules["habana_frameworks.torch"].hpu.is_available = Mock(side_effect=RuntimeError("busy"))
    assert "in use" in refusal("hpu")
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", None)
    assert "does not load" in refusal("hpu")
    card = Nvidia().install(monkeypatch)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "cuda extra" in refusal("cuda")
    card.is_available = lambda: False
    assert "NVIDIA's driver" in refusal("cuda")


@pytest.mark.parametrize(
    ("build", "given", "outcome"),
    [
        ("2.11.0a0+git6fc067b", "", "mode 1"),
        ("2.11.0+hpu_1.24.1", "", "mode 1"),
        ("2.11.0+hpu_1.24.1", "0", "mode 0"),
        ("2.11.0", "", "mode 0"),
        ("2.11.0+cpu", "1", "hotslot: PT_HPU_LAZY_MODE=1 needs Intel's own build"),
    ],
)
def test_the_gaudi_mode_is_set_before_torch_is_imported(build, given, outcome, tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "torch.py").write_text(
        "import os, sys\nsys.exit('mode ' + os.environ['PT_HPU_LAZY_MODE'])"
    )
    (tmp_path / "torch-0.dist-info").mkdir()
    (tmp_path / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {build}\n")
    result = subprocess.run(
        [HOTSLOT, "serve", "--port", "0"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PT_HPU_LAZY_MODE": given},
        **{"capture_output": True, "text": True, "timeout": DEADLINE},
    )
    assert result.stderr.splitlines()[-1].startswith(outcome)


def test_any_torch_of_intels_image_satisfies_the_gaudi_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["gaudi"]
    specifiers = {each.name: each.specifier for each in map(Requirement, wanted)}
    assert not specifiers["torch"]
    assert "habana-torch-plugin" in specifiers
