"""The structs that Python builds from the kernels' declarations, and the checks on them."""

import ctypes

import pytest
from msgspec import defstruct

from llm.backends.cpu import library
from llm.backends.cpu.abi import Structs
from llm.errors import LoadError
from llm.step import Chunk
from tests.support.kernels import BUILDS, KERNELS_FOLDER, compile_library, kernels_for

SOURCE = """
STRUCT(Inner, int32_t small; double wide;);
STRUCT(Mixed, float first, *pointer; int32_t count; Inner inner; const volatile int32_t *flag;);
STRUCT(WithArray, int32_t values[3];);
EXPORT const Mixed mixed = {.first = 0.5, .count = -3, .inner = {7, 1e100}, .flag = (void *)8};
"""


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    source = tmp_path_factory.mktemp("abi") / "structs.c"
    source.write_text(SOURCE)
    path = source.with_suffix(".so")
    compile_library([source], ["-include", KERNELS_FOLDER / "abi.h"], path)
    return ctypes.CDLL(path)


def test_fields_lie_where_c_puts_them(functions):
    mixed = Structs(functions).Mixed.in_dll(functions, "mixed")
    assert (mixed.first, mixed.pointer, mixed.count, mixed.flag) == (0.5, None, -3, 8)
    assert (mixed.inner.small, mixed.inner.wide) == (7, 1e100)


def test_a_struct_that_python_lays_out_differently_is_refused(functions):
    with pytest.raises(LoadError, match="lay out WithArray in another way"):
        Structs(functions).WithArray()


@pytest.mark.parametrize(
    "names", [(*Chunk.__struct_fields__, "added"), Chunk.__struct_fields__[::-1]]
)
def test_kernels_built_for_another_record_are_refused_at_load(names, monkeypatch):
    path = library.load_kernels(None).functions._name
    monkeypatch.setattr(library, "Chunk", defstruct("Chunk", names))
    with pytest.raises(LoadError, match="Chunk is out of date"):
        library.KernelLibrary(BUILDS[0], path)


def test_an_unknown_field_cannot_be_set():
    kernels = kernels_for(BUILDS[0])
    with pytest.raises(AttributeError, match="scael"):
        kernels.call("copy", scael=1)
    arguments = kernels.call("copy", scale=1).arguments
    with pytest.raises(AttributeError, match="widht"):
        arguments.input.widht = 1
