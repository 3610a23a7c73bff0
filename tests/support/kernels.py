"""Every build of the kernels that this machine can run."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
import weakref
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

import setup
from llm.backends.cpu import comparison, memory
from llm.backends.cpu.library import KernelLibrary, load_kernels, supported_instruction_sets

# Each needs only plain AVX-512, and is tested where the processor lacks the real instructions.
EMULATIONS = {"avx512_bf16_emulated": "emulated_bf16.h", "amx_emulated": "emulated_amx.h"}
BUILDS = supported_instruction_sets()
if "avx512" in BUILDS:
    BUILDS[-1:-1] = [name for name in EMULATIONS if name.removesuffix("_emulated") not in BUILDS]

KERNELS_FOLDER = Path(setup.__file__).parent / setup.KERNELS
_COMPILED_FOLDER = Path(setup.__file__).parent / "build" / "test-kernels"
SANITIZERS = os.environ.get("KERNEL_SANITIZERS")
_LARGEST_GUARDED_BYTES = 1 << 30


def compile_library(sources, flags, path):
    command = ["cc", *flags, "-shared", "-fPIC", *sources, "-o", path, "-lm", "-lpthread"]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})


@cache
def kernels_for(build):
    if build not in EMULATIONS and not SANITIZERS:
        return load_kernels(build)
    if build in EMULATIONS:
        # Less optimization changes no bit of the results, and shortens the build.
        flags = [*setup.COMMON_FLAGS, *setup.AVX512, "-O1", "-I", KERNELS_FOLDER]
        flags += ["-include", Path(__file__).with_name(EMULATIONS[build])]
    else:
        flags = [*setup.COMMON_FLAGS, *setup.BUILDS[build or BUILDS[0]]]
    if SANITIZERS:
        flags += ["-O1", "-g", f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"]
    return KernelLibrary(build or BUILDS[0], str(_compiled_once(flags)))


def _compiled_once(flags):
    """Compiling takes ten seconds, so the workers, and later runs, share the result."""
    inputs = sorted([*KERNELS_FOLDER.glob("*.[ch]"), *Path(__file__).parent.glob("*.h")])
    compiler = subprocess.check_output(["cc", "--version"], env=os.environ | {"LD_PRELOAD": ""})
    digest = hashlib.sha256(repr([compiler, flags, *map(Path.read_bytes, inputs)]).encode())
    _COMPILED_FOLDER.mkdir(parents=True, exist_ok=True)
    path = _COMPILED_FOLDER / f"{digest.hexdigest()[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            compile_library(KERNELS_FOLDER.glob("*.c"), flags, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def using_build(build):
    """A context in which the cpu back end loads this build. None is the best one."""
    return mock.patch.object(comparison, "choose_kernels", return_value=kernels_for(build))


def _reserve_exactly(size, reserve=memory.reserve):
    """The address sanitizer guards the heap, but not mappings, nor an arena's pieces."""
    if size > _LARGEST_GUARDED_BYTES:
        return reserve(size)  # Clearing it would make it all resident.
    libc, address = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(max(size, 1))) == 0
    ctypes.memset(address, 0, size)
    block = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(block, libc.free, address).atexit = False
    return np.frombuffer(block, np.uint8)


if SANITIZERS:
    memory.reserve = _reserve_exactly
    memory.Arena.take = lambda self, size: _reserve_exactly(size)
