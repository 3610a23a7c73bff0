"""Builds what is committed, and installs it as a user would. Uncommitted work is not tested."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path
from typing import get_args

import pytest

import install_torch
from llm.settings import InstructionSet
from tests.support import server as server_support
from tests.support.server import Server

pytestmark = pytest.mark.packages

CHECKOUT = Path(__file__).parents[2]
DEADLINE = 1800
ARM_ONLY = {"neon", "neon_i8mm"}
INSTRUCTION_SETS = {
    "x86_64": set(get_args(InstructionSet)) - ARM_ONLY,
    "aarch64": {"portable", *ARM_ONLY},
}.get(platform.machine(), {"portable"})


def attempt(*command, cwd=None, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
    )


def run(*command, cwd=None, **environment):
    result = attempt(*command, cwd=cwd, **environment)
    assert result.returncode == 0, result.stdout
    return result.stdout


def tracked(clone, *folders):
    return set(run("git", "ls-files", *folders, cwd=clone).splitlines())


@pytest.fixture(scope="module", autouse=True)
def away_from_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        yield


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The checkout's own built libraries would hide faults."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", CHECKOUT, folder)
    return folder


@pytest.fixture(scope="module")
def version(clone):
    return tomllib.loads((clone / "pyproject.toml").read_text())["project"]["version"]


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "build", "pipx", "uv")
    return folder


@pytest.fixture(scope="module")
def dist(clone, tools):
    """`build` makes the sdist, and then the wheel from that."""
    run(tools / "bin/python", "-m", "build", cwd=clone)
    return clone / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    [path] = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def sdist(dist):
    [path] = dist.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Gets only the declared dependencies, from the first install."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    yield folder
    shutil.rmtree(folder)  # pytest would keep its gigabyte.


@pytest.fixture(scope="module")
def install(venv, clone):
    run(venv / "bin/python", clone / "install_torch.py", "--build", "cpu", "--no-compile")
    return [venv / "bin/pip", "install", "-c", clone / "constraints.txt"]


def test_the_wheel_suits_any_python_of_this_platform(wheel, version):
    tag = re.sub(r"\W", "_", sysconfig.get_platform())
    assert wheel.name == f"hotslot-{version}-cp311-abi3-{tag}.whl"


def test_the_wheel_holds_the_packages_and_every_instruction_set_and_no_more(wheel, clone, version):
    with zipfile.ZipFile(wheel) as archive:
        names = {n for n in archive.namelist() if not n.startswith(f"hotslot-{version}.dist-info/")}
    sources = tracked(clone, "app", "llm", "pool") - tracked(clone, "llm/backends/cpu/kernels")
    libraries = {f"llm/backends/cpu/_kernels_{name}.abi3.so" for name in INSTRUCTION_SETS}
    assert names == sources | libraries


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_install_serves(source, request, venv, install, clone, version, tiny, monkeypatch):
    run(venv / "bin/pip", "uninstall", "--yes", "hotslot")
    assert not list(venv.rglob("_kernels_*.so"))
    # pip would keep the wheel that it builds, and later install that without compiling.
    flags = [] if source == "wheel" else ["--no-cache-dir"]
    run(*install, *flags, request.getfixturevalue(source))
    assert_serves(venv / "bin/hotslot", venv, clone, version, tiny, monkeypatch)


@pytest.mark.parametrize("installer", ["uv tool", "pipx"])
def test_the_manuals_command_installs_a_tool_with_the_cpu_build_of_torch(
    installer, tools, clone, git_url, version, tiny, tmp_path, monkeypatch
):
    manual = (clone / "docs/install.md").read_text().replace("\\\n", "")
    [command] = re.findall(rf"^{installer} install .*\[cpu\].*", manual, re.M)
    command = command.replace("git+file:///path/to/hotslot", git_url)
    # As in install_torch.py, pip's own sources come before PyTorch's index.
    index = os.environ.get("TORCH_INDEX_URL") or install_torch.CPU_INDEX
    links = os.environ.get("PIP_FIND_LINKS") or f"{index}/torch/"
    command = command.replace(f"{install_torch.CPU_INDEX}/torch/", links)
    home, commands = tmp_path / "home", tmp_path / "bin"
    run(
        *shlex.split(f"{tools}/bin/{command}"),
        UV_TOOL_DIR=str(home / "venvs"),
        UV_TOOL_BIN_DIR=str(commands),
        UV_CACHE_DIR=str(home / "cache"),
        UV_PYTHON=sys.executable,
        PIPX_HOME=str(home),
        PIPX_BIN_DIR=str(commands),
        PIPX_MAN_DIR=str(home / "man"),
        PIPX_DEFAULT_BACKEND="pip",
        KERNEL_BUILDS="portable",  # The other tests make every build, which takes minutes.
    )
    venv = home / "venvs/hotslot"
    assert list(venv.glob("lib/*/site-packages/torch-*+cpu.dist-info"))
    assert not list(venv.glob("lib/*/site-packages/nvidia*"))
    assert_serves(commands / "hotslot", venv, clone, version, tiny, monkeypatch)
    shutil.rmtree(home)


def assert_serves(hotslot, venv, clone, version, tiny, monkeypatch):
    assert run(hotslot, "--version") == f"hotslot {version}\n"
    locate = "import app, llm, pool; print(app.__file__, llm.__file__, pool.__file__, sep='\\n')"
    for path in run(venv / "bin/python", "-c", locate).splitlines():
        assert Path(path).is_relative_to(venv)

    monkeypatch.setattr(server_support, "HOTSLOT", str(hotslot))
    with Server(tiny, is_fresh=True) as server:
        assert server.chat().content
        assert server.request("/").text == (clone / "app/page/index.html").read_text()
        for path in tracked(clone, "app/page"):
            assert server.request(path.removeprefix("app")).text == (clone / path).read_text()
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
        libraries = set(re.findall(r"/.*/_kernels_\w+\.abi3\.so", mapped))
        assert libraries
        assert all(Path(path).is_relative_to(venv) for path in libraries)
        assert "Traceback" not in server.log


def complaint(*command, **environment):
    result = attempt(*command, **environment)
    assert result.returncode != 0
    assert "Traceback" not in result.stdout
    [line] = (line for line in result.stdout.splitlines() if "hotslot needs" in line)
    assert "apt install gcc libc6-dev" in line
    return line


def test_with_no_compiler_on_the_path_an_install_says_so(install, sdist, venv):
    line = complaint(*install, "--no-deps", sdist, PATH=str(venv / "bin"), CC="cc")
    assert "a C compiler, and cc does not run" in line


def test_an_editable_install_names_the_compiler_that_is_absent(install, clone):
    line = complaint(*install, "--no-deps", "--editable", clone, CC="/nonexistent")
    assert "a C compiler, and /nonexistent does not run" in line


def test_without_the_c_headers_an_install_says_so(install, sdist):
    assert "the C library's headers" in complaint(*install, "--no-deps", sdist, CC="cc -nostdinc")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag is x86's")
def test_with_an_old_compiler_an_install_names_the_instruction_set(install, sdist, tmp_path):
    old = tmp_path / "old-cc"
    old.write_text('#!/bin/sh\ncase "$*" in *-mavx512bf16*) exit 1;; esac\nexec cc "$@"\n')
    old.chmod(0o755)
    line = complaint(*install, "--no-deps", sdist, CC=str(old))
    assert f"a newer C compiler: {old} cannot build avx512_bf16" in line
