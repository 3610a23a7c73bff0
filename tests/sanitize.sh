#!/usr/bin/env bash
# Runs the kernels' tests on builds with a sanitizer: tests/sanitize.sh address,undefined | thread
set -euo pipefail
cd "$(dirname "$0")/.."
export KERNEL_SANITIZERS=$1
shift
if [[ $KERNEL_SANITIZERS == thread ]]; then runtime=libtsan.so; else runtime=libasan.so; fi
# Python and torch are not instrumented, and never free everything.
export ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=ignore_noninstrumented_modules=1:halt_on_error=1
tests=(
    tests/llm/backends/test_{matmul,rowwise,attention,recurrent,moe,logprobs,coded,encoder}_kernels.py
    tests/llm/backends/test_{quantization,sampling,kernels_at_scale,thread_pool}.py
    tests/llm/engine/test_same_answer.py tests/llm/engine/test_loop.py
    tests/llm/adapters/test_same_bits.py tests/llm/sharding/test_same_answer_on_ranks.py
    tests/llm/models/test_towers.py::test_the_kernels_are_as_near_as_transformers_in_bfloat16
    tests/llm/models/test_families.py::test_every_build_is_as_close_to_fp32_as_transformers_bf16_is
)
LD_PRELOAD="$(cc -print-file-name=$runtime) $(cc -print-file-name=libstdc++.so)" \
    setarch -R "${PYTHON:-.venv/bin/python}" -m pytest --capture=sys -k "not smol and not 70b" "${tests[@]}" "$@"
