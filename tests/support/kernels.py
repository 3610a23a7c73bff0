"""Every build of the kernels that this machine can run."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import setup
from llm.backends.cpu.library import Kernels, load_kernels, supported_instruction_sets

EMULATED = "avx512_bf16_emulated"
BUILDS = supported_instruction_sets()
if BUILDS[0] in ("avx512", "avx512_vnni"):
    BUILDS.append(EMULATED)


@cache
def kernels_for(build):
    if build != EMULATED:
        return load_kernels(build)
    sources = (Path(setup.__file__).parent / setup.KERNELS).glob("*.c")
    stand_in = Path(__file__).with_name("emulated_bf16.h")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        flags = [
            *setup.COMMON_FLAGS,
            *setup.BUILDS[BUILDS[0]],
            "-include",
            stand_in,
            "-shared",
            "-fPIC",
        ]
        subprocess.run(["cc", *flags, *sources, "-o", library, "-lm", "-lpthread"], check=True)
        return Kernels(build, library)
