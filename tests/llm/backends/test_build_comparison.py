"""The comparison of a build with a plain one at start, and what follows when they differ."""

import ctypes
import logging
import math

import pytest

from llm.backends.cpu import comparison
from llm.backends.cpu.comparison import PLAIN_BUILDS, choose_kernels
from llm.backends.cpu.library import KernelLibrary, load_kernels, supported_instruction_sets
from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.kernels import BUILDS, kernels_for

SUPPORTED = supported_instruction_sets()
# A stand-in takes this name, on any processor.
FAULTY = "amx"


class FaultyLibrary(KernelLibrary):
    """The portable build, but that one kind of matmul is multiplied by `factor`."""

    def __init__(self, bits, has_many_rows, factor):
        super().__init__(FAULTY, load_kernels("portable").functions._name)
        self._faulty_kind, self._factor = (bits, has_many_rows), factor

    def call(self, kernel, /, **arguments):
        if kernel.endswith("linear"):
            bits = self.structs.Matrix.from_address(arguments["matrix"]).bits
            rows = ctypes.c_int32.from_address(arguments["input"].count).value
            if (bits, rows > 1) == self._faulty_kind:
                arguments["scale"] *= self._factor
        return super().call(kernel, **arguments)


@pytest.fixture(autouse=True)
def _forget_the_choice():
    comparison._best_correct_build.cache_clear()
    yield
    comparison._best_correct_build.cache_clear()


@pytest.fixture
def spoil(monkeypatch):
    def spoil(*fault):
        builds = {FAULTY: FaultyLibrary(*fault), "portable": load_kernels("portable")}
        monkeypatch.setattr(comparison, "supported_instruction_sets", lambda: list(builds))
        monkeypatch.setattr(comparison, "load_kernels", builds.get)
        monkeypatch.setitem(PLAIN_BUILDS, FAULTY, "portable")

    return spoil


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize("build", SUPPORTED)
def test_every_build_of_this_processor_passes(build):
    assert choose_kernels(build).name == build


@pytest.mark.skipif(not {"amx_emulated", "avx512_vnni"} <= {*BUILDS}, reason="needs the emulation")
def test_the_amx_build_passes_on_its_emulation(monkeypatch):
    builds = {"amx": kernels_for("amx_emulated"), "avx512_vnni": load_kernels("avx512_vnni")}
    monkeypatch.setattr(comparison, "load_kernels", builds.get)
    assert choose_kernels("amx") is builds["amx"]


def test_a_difference_within_rounding_keeps_the_best_build(spoil, caplog):
    spoil(16, True, 1 + 1e-6)
    assert choose_kernels(None).name == FAULTY
    assert not warnings_in(caplog)


@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.parametrize("has_many_rows", [False, True])
@pytest.mark.parametrize(("bits", "weight_type"), [(16, "bf16"), (8, "int8")])
def test_a_wrong_build_gives_way_with_one_warning(
    spoil, caplog, bits, weight_type, has_many_rows, factor
):
    spoil(bits, has_many_rows, factor)
    assert [choose_kernels(None).name for _ in range(2)] == ["portable"] * 2
    [warning] = warnings_in(caplog)
    assert "the amx kernels differ from the portable kernels" in warning
    assert f"a {41 if has_many_rows else 1}-row {weight_type} matmul" in warning


def test_a_wrong_build_that_was_asked_for_stops_the_start(spoil):
    spoil(8, True, 1.001)
    with pytest.raises(LoadError, match=r"amx kernels differ .* leave out instruction-set"):
        choose_kernels(FAULTY)


def test_a_model_is_loaded_on_the_next_build(spoil, tiny):
    spoil(16, False, 1.001)
    settings = EngineSettings(model=str(tiny), enforce_eager=True, max_model_len=64, threads=1)
    assert RunnerLoader(settings, Device()).load(1).backend.instruction_set == "portable"
