"""Builds the C kernels once for each instruction set. They are loaded with ctypes."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("llm/backends/cpu/kernels")

# Results stay bit-identical across code paths only if the compiler fuses no arithmetic itself.
COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI}
    BUILDS["avx512_bf16"] = [*VNNI, "-mavx512bf16"]
elif platform.machine() == "aarch64":
    BUILDS["neon"] = ["-march=armv8.2-a+dotprod"]

if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                f"llm.backends.cpu._kernels_{name}",
                sources=sorted(map(str, KERNELS.glob("*.c"))),
                depends=sorted(map(str, KERNELS.glob("*.h"))),
                extra_compile_args=[*COMMON_FLAGS, *flags],
                libraries=["m", "pthread"],
                py_limited_api=True,
            )
            for name, flags in BUILDS.items()
        ],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
