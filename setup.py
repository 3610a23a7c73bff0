"""Builds the C kernels once for each instruction set. They are loaded with ctypes.

KERNEL_BUILDS chooses the builds: all (the default), native (those that this processor runs),
portable, or none.
"""

import copy
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("llm/backends/cpu/kernels")

# Results stay bit-identical across code paths only if the compiler fuses no arithmetic itself.
COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI}
    BUILDS["avx512_bf16"] = [*VNNI, "-mavx512bf16"]
    BUILDS["amx"] = [*BUILDS["avx512_bf16"], "-mamx-tile", "-mamx-bf16", "-mamx-int8"]
    BUILDS["avx_vnni"] = [*AVX2, "-mavxvnni"]
elif platform.machine() == "aarch64":
    BUILDS["neon"] = ["-march=armv8.2-a+dotprod"]
    # GCC's early scheduling would load a tile's operands all at once, and spill its sums.
    BUILDS["neon_i8mm"] = ["-march=armv8.2-a+dotprod+i8mm+bf16", "-fno-schedule-insns"]

# These need a recent compiler and assembler. Else the next best build serves their processors.
OPTIONAL_BUILDS = ("amx", "avx_vnni", "neon_i8mm")

ADVICE = (
    "Install GCC 10 or later (apt install gcc libc6-dev, or dnf install gcc), "
    "name another compiler with CC, or install a hotslot wheel."
)


def module_of(build: str) -> str:
    return f"llm.backends.cpu._kernels_{build}"


def native_builds(compiler: list[str]) -> list[str]:
    """The builds that this processor runs, or all of them where the compiler cannot tell."""
    command = [*compiler, "-march=native", "-dM", "-E", "-x", "c", os.devnull]
    macros = subprocess.run(command, capture_output=True, text=True).stdout.split()
    if "__x86_64__" not in macros:
        return list(BUILDS)

    def has(flag: str) -> bool:
        # Each of these flags has a macro of its own name: -mamx-tile has __AMX_TILE__.
        return f"__{flag.removeprefix('-m').replace('-', '_').upper()}__" in macros

    return [name for name, flags in BUILDS.items() if all(map(has, flags))]


class BuildKernels(build_ext):
    """Builds on all cores. It tries the compiler first, so that a failure says what is missing."""

    def build_extensions(self) -> None:
        compiler = self.compiler.compiler_so[0]
        self._require("int x;", [], f"a C compiler, and {compiler} does not run")
        self._require("#include <stdlib.h>", [], "the C library's headers")
        for name, flags in BUILDS.items():
            if name not in OPTIONAL_BUILDS:
                self._require(
                    "int x;", flags, f"a newer C compiler: {compiler} cannot build {name}"
                )
        chosen = self._chosen_builds()
        self.extensions = [ext for ext in self.extensions if ext.name in map(module_of, chosen)]
        self.parallel = True
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        # The builds have the same sources, so in one folder they would mix their object files.
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, ext.name))
        if "-mavx2" in ext.extra_compile_args:
            ext.extra_compile_args += self._precompile_intrinsics(ext, Path(builder.build_temp))
        build_ext.build_extension(builder, ext)

    def _chosen_builds(self) -> list[str]:
        match os.environ.get("KERNEL_BUILDS") or "all":
            case "all":
                return list(BUILDS)
            case "native":
                return native_builds(self.compiler.compiler_so)
            case "portable":
                return ["portable"]
            case "none":
                return []
        raise SystemExit("error: KERNEL_BUILDS must be all, native, portable or none.")

    def _precompile_intrinsics(self, ext: Extension, folder: Path) -> list[str]:
        """Returns flags that save parsing the header for each file, a fifth of a build's time."""
        folder.mkdir(parents=True, exist_ok=True)
        header = folder / "intrinsics.h"
        header.write_text("#include <immintrin.h>\n")
        # If this fails, the compiler reads the header itself, and reports any real fault then.
        command = [*self.compiler.compiler_so, *ext.extra_compile_args, "-x", "c-header", header]
        subprocess.run([*command, "-o", f"{header}.gch"], capture_output=True)
        return ["-include", str(header)]

    def _require(self, code: str, flags: list[str], need: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(f"{code}\n")
            try:
                self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=flags)
            except CompileError:
                # An editable install would bury any other exception in a traceback.
                raise SystemExit(f"error: hotslot needs {need}. {ADVICE}") from None


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                module_of(name),
                sources=sorted(map(str, KERNELS.glob("*.c"))),
                depends=sorted(map(str, KERNELS.glob("*.h"))),
                # Python's own flags ask for debug information, which slows the build.
                extra_compile_args=[*COMMON_FLAGS, *flags, "-g0"],
                libraries=["m", "pthread"],
                py_limited_api=True,
                optional=name in OPTIONAL_BUILDS,
            )
            for name, flags in BUILDS.items()
        ],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
