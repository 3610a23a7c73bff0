"""Builds ctypes structs from the declarations that the kernels export; see kernels/abi.h."""

import ctypes
import re
from typing import Any

from llm.errors import LoadError

_NUMBERS = {
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
_FIELDS = re.compile(r"\s*(?:const |volatile )*(\w+) ([^;]+);")


class _Declaration(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("fields", ctypes.c_char_p))


class Structs:
    """Each of a library's STRUCTs, as an attribute. A field that C lacks cannot be set."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        declaration = _Declaration.in_dll(self._library, f"{name}_declaration")
        fields = [
            (field.strip("* "), ctypes.c_void_p if "*" in field else self._type(kind))
            for kind, names in _FIELDS.findall(declaration.fields.decode())
            for field in names.split(",")
        ]
        struct: Any = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        if ctypes.sizeof(struct) != declaration.size:
            raise LoadError(f"the C kernels lay out {name} in another way than Python does")
        setattr(self, name, struct)
        return struct

    def check_mirror(self, name: str, fields: tuple[str, ...], size: int) -> None:
        """Checks a struct whose arrays NumPy fills against the Python record that it mirrors."""
        struct = getattr(self, name)
        if (tuple(field for field, _ in struct._fields_), ctypes.sizeof(struct)) != (fields, size):
            raise LoadError(f"the C kernels' {name} is out of date: build hotslot again")

    def _type(self, name: str) -> Any:
        return _NUMBERS.get(name) or getattr(self, name)
