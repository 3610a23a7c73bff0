"""Loads the build of the kernels that suits this CPU, and prepares calls to them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, get_args

from llm.backends.cpu.abi import Structs
from llm.errors import LoadError
from llm.settings import InstructionSet
from llm.step import SAMPLING, Chunk, SampleRequest


class Call(NamedTuple):
    kernel: int  # Its address.
    arguments: Any  # Its own struct.


class KernelLibrary:
    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.functions = ctypes.CDLL(path)  # Calls through it release the GIL.
        self.functions.cpu_runs.restype = ctypes.c_bool
        self.functions.kv_bytes.restype = ctypes.c_size_t
        self.functions.packed_bytes.restype = ctypes.c_size_t
        self.structs = Structs(self.functions)
        for record in (Chunk, SampleRequest):
            fields = record.__struct_fields__
            self.structs.check_mirror(record.__name__, fields, 4 * len(fields))
        self.structs.check_mirror("Sampling", SAMPLING.names or (), SAMPLING.itemsize)
        self.layout = self.structs.Layout.in_dll(self.functions, "layout")
        self._kernels: dict[str, tuple[int, Any]] = {}

    def call(self, kernel: str, /, **arguments: Any) -> Call:
        """Fills in a kernel's struct. The fields that are left out are zero."""
        if kernel not in self._kernels:
            struct_name = ctypes.c_char_p.in_dll(self.functions, f"{kernel}_kernel")
            struct = getattr(self.structs, (struct_name.value or b"").decode())
            self._kernels[kernel] = ctypes.addressof(struct_name), struct
        address, struct = self._kernels[kernel]
        return Call(address, struct(**arguments))


class CallList:
    """Calls in the form that C runs them. It keeps their arguments alive."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.count = len(calls)
        self._calls = calls
        words = [word for call in calls for word in (call.kernel, ctypes.addressof(call.arguments))]
        self.array = (ctypes.c_void_p * len(words))(*words)


def supported_instruction_sets() -> list[str]:
    """The builds that this CPU runs, the best first."""
    cpu_runs = _load("portable").functions.cpu_runs
    built = (name for name in get_args(InstructionSet) if _find(name))
    return [name for name in built if cpu_runs(name.encode())]


def load_kernels(instruction_set: str | None) -> KernelLibrary:
    supported = supported_instruction_sets()
    if instruction_set and instruction_set not in supported:
        raise LoadError(f"this CPU lacks {instruction_set}; it runs {', '.join(supported)}")
    return _load(instruction_set or supported[0])


@cache
def _load(name: str) -> KernelLibrary:
    if not (path := _find(name)):
        raise LoadError("the C kernels are not built: install hotslot with pip, or run make")
    return KernelLibrary(name, path)


def _find(name: str) -> str | None:
    found = find_spec(f"{__package__}._kernels_{name}")
    return found.origin if found else None
