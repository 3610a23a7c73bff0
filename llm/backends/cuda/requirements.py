"""What an NVIDIA card needs of the machine, and which of it is missing."""

import os
import re
import shutil
import sysconfig
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch

from llm.errors import AbsentDeviceError, LoadError, first_line
from llm.hardware import has_card

# The first driver that runs each major version of CUDA.
_FIRST_DRIVERS = {"12": 525, "13": 580}


def why_no_card(root: Path = Path("/")) -> LoadError:
    """For a torch that sees none. It is an `AbsentDeviceError` unless the machine has one."""
    built_for, driver = torch.version.cuda, _driver_version(root)
    needed = _FIRST_DRIVERS.get(str(built_for).partition(".")[0], 0)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_present = (driver or has_card("cuda", root)) and not is_hidden
    if not built_for:
        cause = (
            f"needs a CUDA build of torch, not {torch.__version__}: install one, or use the "
            "Dockerfile's cuda target"
        )
    elif is_hidden:
        cause = "is hidden by CUDA_VISIBLE_DEVICES"
    elif driver and int(driver.partition(".")[0]) < needed:
        cause = (
            f"has NVIDIA's driver {driver}, but torch {torch.__version__} is built for CUDA "
            f"{built_for}, which needs {needed} or later: update the driver, or install a torch "
            "that is built for an earlier CUDA"
        )
    elif driver:
        cause = f"has NVIDIA's driver {driver}, but cannot be reached: give a container --gpus all"
    else:
        cause = (
            f"was not found: install NVIDIA's driver for CUDA {built_for} or later, and give a "
            "container --gpus all"
        )
    return (LoadError if is_present else AbsentDeviceError)(f"the device cuda {cause}")


def refuse_unless_triton_builds() -> None:
    """Triton compiles a C module before its first kernel, unless its cache has it. So does this."""
    if import_module("triton").knobs.runtime.interpret:
        return
    try:
        import_module("triton.backends.nvidia.driver").CudaUtils()
    except Exception as error:
        raise LoadError(
            f"the cuda back end cannot start Triton: {_missing_tool() or first_line(error)}"
        ) from error


def _missing_tool() -> str | None:
    named = os.environ.get("CC")
    if named and not shutil.which(named):
        return f"CC names the C compiler {named}, which is not there"
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        return "it needs a C compiler, as from apt install gcc libc6-dev"
    if not (header := Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")).is_file():
        return (
            f"it needs Python's headers ({header}), as from apt install "
            f"python{sysconfig.get_python_version()}-dev"
        )
    return None


def _driver_version(root: Path) -> str | None:
    with suppress(OSError):
        text = (root / "proc/driver/nvidia/version").read_text()
        if found := re.search(r"NVRM version:.*?\s(\d+\.[\d.]+)", text):
            return found[1]
    return None
