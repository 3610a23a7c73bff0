"""Installs the build of torch that suits this machine, into the Python that runs this script.

On Linux pip's usual torch brings several GB of CUDA libraries, on x86-64 and on Arm alike. Once
another build is installed, pip keeps it when it installs hotslot. Unknown options go to pip.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
INDEX_DEADLINE_SECONDS = 15
CONSTRAINTS = Path(__file__).with_name("constraints.txt")
PIP = [sys.executable, "-m", "pip"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--build",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="auto looks for a card, and takes the CUDA build if it cannot get the CPU build",
    )
    arguments, pip_options = parser.parse_known_args()
    [version] = re.findall(r"^torch==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    install = [*PIP, "install", *pip_options]
    if arguments.build == "auto":
        install_for_this_machine(install, version)
    elif arguments.build == "cuda":
        install_cuda_build(install, version)
    elif failure := install_cpu_build(install, version):
        sys.exit(f"error: {failure}.")


def install_for_this_machine(install: list[str], version: str) -> None:
    # An image copies this script alone, and names its build.
    from llm.hardware import has_card

    installed = next((found.version for found in metadata.distributions(name="torch")), "")
    if find_spec("habana_frameworks"):
        say(f"Keeping torch {installed}, which Intel's Gaudi bridge needs.")
    # WSL and sandboxed containers have NVIDIA's driver, but show no card on the PCI bus.
    elif has_card("cuda") or shutil.which("nvidia-smi"):
        install_cuda_build(install, version)
    elif installed.partition("+")[0] == version:
        say(f"Keeping torch {installed}.")
    else:
        if has_card("hpu"):
            say("This machine has a Gaudi, but not Intel's bridge. To use it, run in their image.")
        if failure := install_cpu_build(install, version):
            say(f"warning: {failure}, so the usual build takes its place. It is several GB larger.")
            install_cuda_build(install, version)


def install_cuda_build(install: list[str], version: str) -> None:
    say(f"Installing a CUDA build of torch {version}.")
    # Where pip's sources have the CPU build too, pip would prefer that.
    if not succeeds([*install, f"torch=={version},!={version}+cpu"]):
        sys.exit(f"error: pip could not install a CUDA build of torch {version}.")


def install_cpu_build(install: list[str], version: str) -> str | None:
    """Returns the reason if it fails. torch's dependencies come later, with hotslot's own."""
    say(f"Installing the CPU build of torch {version}.")
    install = [*install, "--no-deps", f"torch=={version}+cpu"]
    # Most people's sources lack this build, and pip's error about that would only alarm them.
    if succeeds(install, stderr=subprocess.DEVNULL):
        return None
    index = os.environ.get("TORCH_INDEX_URL") or CPU_INDEX
    source = ["--no-index", "--find-links", f"{index.rstrip('/')}/torch/"]
    if lists_torch(source) and succeeds([*install, *source]):
        return None
    host = urlsplit(index).hostname or index  # The whole URL may hold a password.
    return f"torch {version}+cpu could not be had from pip's sources or from {host}"


def lists_torch(source: list[str]) -> bool:
    """Asks under one deadline, since pip's own timeout starts anew for each address and retry."""
    command = [*PIP, "index", "versions", "torch", "--retries", "0", *source]
    try:
        asked = subprocess.run(command, capture_output=True, timeout=INDEX_DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return asked.returncode == 0


def succeeds(command: list[str], stderr: int | None = None) -> bool:
    return subprocess.call(command, stderr=stderr) == 0


def say(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    main()
