#!/bin/sh
# Runs the kernels' tests on the Arm builds, under emulation: tests/arm.sh [FOLDER [OPTION...]]
# The options go to pytest.
# Needs `make test` to have run, and Debian's mmdebstrap, qemu-user and gcc-aarch64-linux-gnu.
set -eu
cd "$(dirname "$0")/.."
folder=$(realpath -m "${1:-build/arm}")
shift $(($# > 0))
pip=.venv/bin/pip

if [ ! -e "$folder/installed" ]; then
    mkdir -p "$folder"
    mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm "$folder/root"
    # The last torch whose Arm wheel needs no CUDA libraries.
    $pip install -q --target "$folder/packages" --python-version 3.11 --only-binary :all: --no-compile \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --platform manylinux_2_31_aarch64 --platform manylinux_2_34_aarch64 \
        --no-deps torch==2.10.0 sympy mpmath==1.3.0 networkx setuptools \
        $($pip freeze --exclude-editable | grep -ivE '^(hotslot|torch|sympy|mpmath|networkx|ruff|mypy|nvidia|triton|cuda|ray|playwright)')
    touch "$folder/installed"
fi

rm -rf "$folder/tree"
mkdir "$folder/tree"
git ls-files -co --exclude-standard llm tests setup.py pyproject.toml | xargs cp --parents -t "$folder/tree"
cd "$folder/tree"
arm() { PYTHONPATH="$folder/packages:." qemu-aarch64 -L "$folder/root" "$folder/root/usr/bin/python3" "$@"; }
for build in portable neon neon_i8mm; do
    flags=$(arm -c "import setup; print(*setup.COMMON_FLAGS, *setup.BUILDS['$build'])")
    # shellcheck disable=SC2086
    aarch64-linux-gnu-gcc $flags -shared -fPIC llm/backends/cpu/kernels/*.c -lm -lpthread \
        -o "llm/backends/cpu/_kernels_$build.abi3.so"
done
tests=$(printf 'tests/llm/backends/test_%s.py ' matmul_kernels rowwise_kernels attention_kernels \
    recurrent_kernels moe_kernels coded_kernels encoder_kernels kernels_at_scale \
    quantization sampling build_comparison)
# shellcheck disable=SC2086
arm -m pytest -q -k "neon and not smol and not 70b" \
    $tests tests/llm/engine/test_same_answer.py "$@"
