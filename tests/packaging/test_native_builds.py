"""Which builds of the kernels `make` compiles for a processor."""

import pytest

import setup

pytestmark = pytest.mark.skipif("avx2" not in setup.BUILDS, reason="the processors are x86's")


def builds_for(processor):
    compiler = f'exec cc "$@" -march={processor}'  # The last -march counts.
    return setup.native_builds(["sh", "-c", compiler, "cc"])


def test_a_processor_gets_the_builds_that_it_runs():
    assert builds_for("x86-64") == ["portable"]
    assert builds_for("haswell") == ["portable", "avx2"]
    assert builds_for("cooperlake") == ["portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"]
    assert builds_for("sapphirerapids") == list(setup.BUILDS)


def test_a_compiler_that_cannot_tell_makes_every_build():
    assert builds_for("unknown") == list(setup.BUILDS)
