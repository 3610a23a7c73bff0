"""Runs install_torch.py with the real pip, on stand-in wheels and an index on loopback."""

import os
import re
import shutil
import socket
import subprocess
import threading
import tomllib
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import pytest

import install_torch

CHECKOUT = Path(__file__).parents[2]
[VERSION] = re.findall(r"torch==(\S+)", (CHECKOUT / "constraints.txt").read_text())
CPU_BUILD = f"{VERSION}+cpu"


def write_wheel(folder, name, version, requires=()):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {other}" for other in requires]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(fields))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")


class Machine:
    """An empty environment, whose pip has one source of its own with the usual build of torch."""

    def __init__(self, folder):
        self.folder, self.sources, self.index = folder, folder / "sources", folder / "index"
        venv.create(folder, symlinks=True)
        [self.packages] = folder.glob("lib/*/site-packages")
        # Importing pip to find it would break a later import of setuptools.
        (self.packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
        write_wheel(self.sources, "torch", VERSION, ["cuda_libraries"])
        write_wheel(self.sources, "cuda_libraries", "1")
        write_wheel(self.index / "torch", "torch", CPU_BUILD, ["sympy"])
        write_wheel(self.index / "sympy", "sympy", "1")
        self.requests = []
        self.index_url = None

    def run(self, *arguments):
        environment = {
            "PATH": str(self.folder / "bin"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_FIND_LINKS": str(self.sources),
            "TORCH_INDEX_URL": self.index_url,
        }
        command = [self.folder / "bin/python", *arguments]
        return subprocess.run(
            command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=120
        )

    def install(self, card=None, deadline=100):
        """Returns what the script printed. `card` stands in for the PCI bus."""
        code = (
            "import install_torch, llm.hardware\n"
            f"llm.hardware.has_card = lambda kind: kind == {card!r}\n"
            f"install_torch.INDEX_DEADLINE_SECONDS = {deadline}\n"
            "install_torch.main()"
        )
        result = self.run("-c", code)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def already_has(self, build):
        write_wheel(self.folder / "old", "torch", build)
        shutil.unpack_archive(next(self.folder.glob("old/*")), self.packages, "zip")

    def installed(self):
        return {path.stem for path in self.packages.glob("*.dist-info")}


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            machine.requests.append(self.path)

    handler = partial(Handler, directory=machine.index)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        machine.index_url = f"http://127.0.0.1:{server.server_port}/"
        yield machine
        server.shutdown()


def test_the_cpu_build_comes_from_pips_own_sources_when_they_have_it(machine):
    write_wheel(machine.sources, "torch", CPU_BUILD)
    machine.install()
    assert machine.installed() == {f"torch-{CPU_BUILD}"}
    assert not machine.requests


def test_otherwise_torch_and_nothing_else_comes_from_the_index(machine):
    printed = machine.install(card="hpu")
    assert machine.installed() == {f"torch-{CPU_BUILD}"}
    assert {path.split("/")[1] for path in machine.requests} == {"torch"}
    assert "has a Gaudi, but not Intel's bridge" in printed


def test_an_index_that_never_answers_gives_way_to_the_usual_build(machine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        machine.index_url = f"http://user:secret@127.0.0.1:{silent.getsockname()[1]}"
        printed = machine.install(deadline=0.5)
    assert machine.installed() == {f"torch-{VERSION}", "cuda_libraries-1"}
    assert "from 127.0.0.1, so the usual build takes its place" in printed
    assert "secret" not in printed


def test_an_image_fails_rather_than_take_the_usual_build(machine):
    shutil.rmtree(machine.index / "torch")
    for name in ("install_torch.py", "constraints.txt"):
        shutil.copy(CHECKOUT / name, machine.folder)
    result = machine.run(machine.folder / "install_torch.py", "--build", "cpu", "--no-cache-dir")
    assert result.returncode == 1
    assert f"error: torch {CPU_BUILD} could not be had" in result.stderr
    assert not machine.installed()


@pytest.mark.parametrize("sign", ["PCI device", "nvidia-smi"])
def test_with_an_nvidia_card_the_cuda_build_replaces_the_cpu_build(machine, sign):
    write_wheel(machine.sources, "torch", CPU_BUILD)
    machine.already_has(CPU_BUILD)
    if sign == "nvidia-smi":
        (machine.folder / "bin/nvidia-smi").touch(0o755)
    machine.install(card="cuda" if sign == "PCI device" else None)
    assert machine.installed() == {f"torch-{VERSION}", "cuda_libraries-1"}
    assert not machine.requests


def test_a_build_of_the_right_version_is_kept(machine):
    machine.already_has(f"{VERSION}+cu126")
    machine.install()
    assert machine.installed() == {f"torch-{VERSION}+cu126"}


def test_beside_the_gaudi_bridge_any_version_is_kept(machine):
    machine.already_has("2.11.0+hpu")
    (machine.packages / "habana_frameworks").mkdir()
    machine.install(card="hpu")
    assert machine.installed() == {"torch-2.11.0+hpu"}


@pytest.mark.parametrize("has_bridge", [False, True])
def test_make_shares_the_torch_of_intels_image_and_pins_any_other(machine, has_bridge):
    if has_bridge:
        (machine.packages / "habana_frameworks").mkdir()
    python, new = machine.folder / "bin/python", machine.folder / "new"
    command = ["make", "--dry-run", f"PYTHON={python}", f"VENV={new}", "run"]
    steps = subprocess.check_output(command, cwd=CHECKOUT, env={"PATH": os.defpath}, text=True)
    assert ("--system-site-packages" in steps) == has_bridge
    assert ("-c constraints.txt" in steps) != has_bridge
    assert steps.index("install_torch.py") < steps.index(" -e .")


def test_the_cpu_extra_names_the_tested_version_and_the_manual_its_index():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["cpu"] == [f"torch=={CPU_BUILD}"]
    assert f"{install_torch.CPU_INDEX}/torch/" in (CHECKOUT / "docs/install.md").read_text()
