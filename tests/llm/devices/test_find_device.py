import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from packaging.requirements import Requirement

from llm.backends.cuda.requirements import why_no_card
from llm.backends.find_device import find_device
from llm.backends.hpu import mode
from llm.errors import LoadError
from llm.hardware import has_card
from llm.settings import EngineSettings
from tests.support.cards.gaudi import Gaudi
from tests.support.cards.nvidia import Nvidia
from tests.support.server import DEADLINE, HOTSLOT


def kind(**settings):
    return find_device(EngineSettings(**settings)).kind


@pytest.fixture(autouse=True)
def no_card(monkeypatch, tmp_path):
    """The machine's /proc and /sys lie in `tmp_path`."""
    monkeypatch.setattr("llm.backends.cuda.device.why_no_card", partial(why_no_card, tmp_path))
    monkeypatch.setattr("llm.backends.hpu.device.has_card", partial(has_card, root=tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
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


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": kind}


def driver(module):
    return {"proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX {module}\nGCC version: 12.2"}


@pytest.mark.parametrize(
    ("built_for", "files", "cause"),
    [
        (None, {}, None),
        ("13.0", {}, None),
        (None, pci("0x10de", "0x060400"), None),  # A bridge.
        (None, pci("0x10de", "0x030200"), "needs a CUDA build of torch"),
        (None, driver("x86_64 Kernel Module  580.65.06"), "needs a CUDA build of torch"),
        ("13.0", pci("0x10de", "0x030200"), "install NVIDIA's driver"),
        ("13.0", driver("x86_64 Kernel Module  535.183.01"), "driver 535.183.01, .* needs 580"),
        ("13.0", driver("Open Kernel Module for x86_64  570.86"), "driver 570.86, .* needs 580"),
        ("12.8", driver("x86_64 Kernel Module  535.183.01"), "cannot be reached: .* --gpus all"),
        (None, pci("0x1da3", "0x120000"), "needs habana-torch-plugin"),
    ],
)
def test_auto_says_why_it_serves_on_the_cpu_beside_a_card(
    built_for, files, cause, tmp_path, monkeypatch, caplog
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    caplog.set_level("WARNING")
    assert kind() == "cpu"
    assert len(caplog.records) == bool(cause)
    assert re.search(cause or "", caplog.text)


@pytest.mark.parametrize(
    ("environment", "has_headers", "cause"),
    [
        ({"PATH": "/nowhere"}, True, "needs a C compiler"),
        ({"CC": "no-such-cc"}, True, "CC names the C compiler no-such-cc"),
        ({"CC": "false"}, False, r"needs Python's headers .* python3\.\d+-dev"),
        ({"CC": "false"}, True, "non-zero exit status"),
    ],
)
def test_what_triton_lacks_is_named_as_the_device_opens(
    environment, has_headers, cause, tmp_path, monkeypatch
):
    """Triton itself tries to build, against an empty file in place of the driver's library."""
    Nvidia().install(monkeypatch)
    for name in ["libcuda.so.1", *["Python.h"] * has_headers]:
        (tmp_path / name).touch()
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    folders = dict.fromkeys(["TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(tmp_path))
    for name, value in (folders | {"TRITON_INTERPRET": "0"} | environment).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LoadError, match=f"cannot start Triton: .*{cause}"):
        kind()
    assert kind(backend="torch") == "cuda"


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


@pytest.fixture
def bridge(tmp_path, monkeypatch):
    """The folder of the bridge's libraries, beside Intel's build of torch."""
    spec = ModuleSpec("habana_frameworks", None, is_package=True)
    spec.submodule_search_locations.append(str(tmp_path))
    monkeypatch.setattr(mode, "find_spec", lambda name: spec)
    monkeypatch.setattr(mode, "version", lambda name: "2.11.0a0+git6fc067b")
    (folder := tmp_path / "torch/lib").mkdir(parents=True)
    return folder


def gaudi_environment(**given):
    mode.choose_gaudi_mode(environment := {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]} | given)
    return environment


def test_a_bridge_that_has_dropped_lazy_mode_compiles(bridge):
    (bridge / "libhabana_pytorch2_plugin.so").touch()
    assert gaudi_environment()["PT_HPU_LAZY_MODE"] == "0"
    with pytest.raises(LoadError, match="that still has lazy mode"):
        gaudi_environment(PT_HPU_LAZY_MODE="1")
    (bridge / "libhabana_pytorch_plugin.so").touch()
    assert gaudi_environment()["PT_HPU_LAZY_MODE"] == "1"


def test_recipes_are_kept_unless_the_bridge_would_abort_on_the_folder(bridge, tmp_path, caplog):
    name = "PT_HPU_RECIPE_CACHE_CONFIG"
    assert gaudi_environment()[name] == f"{tmp_path}/hotslot-gaudi/recipes,False,8192"
    assert gaudi_environment(**{name: "/own,True,1"})[name] == "/own,True,1"
    assert name not in gaudi_environment(**{name: ""})
    (tmp_path / "file").touch()
    for folder in ("file", "a,b"):
        assert name not in gaudi_environment(XDG_CACHE_HOME=str(tmp_path / folder))
    assert caplog.text.count("Compiled shapes cannot be kept") == 2


def test_any_torch_of_intels_image_satisfies_the_gaudi_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["gaudi"]
    specifiers = {each.name: each.specifier for each in map(Requirement, wanted)}
    assert not specifiers["torch"]
    assert "habana-torch-plugin" in specifiers
