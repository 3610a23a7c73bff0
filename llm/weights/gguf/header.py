"""Parses the header of one GGUF file, trusting none of the sizes that it claims."""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm.errors import LoadError
from llm.weights.gguf.types import TYPES, TensorType

# The largest real headers take 16 MB, for 1.3 million values and a few thousand tensors.
MOST_HEADER_BYTES = 128 << 20
MOST_VALUES = 4 << 20
MOST_ENTRIES = 1 << 16  # Of keys, and of tensors.
PROJECTOR_HEADER_BYTES = 1 << 20  # A projector has no vocabulary, so its header is far shorter.
_MOST_NAME_BYTES = 256
_MOST_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32

# The types of values, by their numbers in the file. The letters are those of `struct`.
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    path: Path
    type: TensorType
    shape: tuple[int, ...]  # The outermost first.
    start: int  # In bytes, from the start of the file.

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) // self.type.block_size * self.type.block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if cause := _other_format(file.read(64)):
                raise LoadError(f"{path} {cause}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data, len(data)).header()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


def parse_header(path: Path, start: bytes, file_bytes: int) -> Header:
    """For a file that is yet to be fetched to `path`, from its first bytes and its size."""
    if cause := _other_format(start[:64]):
        raise LoadError(f"{path} {cause}")
    return _Parser(path, start, file_bytes).header()


def _other_format(start: bytes) -> str | None:
    """Says what a file is, unless it starts like a GGUF file that loads."""
    if start.startswith(b"GGUF"):
        version = int.from_bytes(start[4:8], "little")
        if version in (2, 3) or len(start) < 8:
            return None
        if int.from_bytes(start[4:8], "big") in (1, 2, 3):
            return "is a big-endian GGUF file; get the usual, little-endian one"
        return f"has GGUF version {version}; only versions 2 and 3 load"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty; download it again"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run git lfs pull"
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not the model; download it from a link with /resolve/, not /blob/"
    if start[3::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        return "is in the old GGML format; get a GGUF file of this model"
    return f"is not a GGUF file: it starts with {start[:8]!r}"


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytes, file_bytes: int) -> None:
        self._path = path
        self._data = data
        self._file_bytes = file_bytes
        self._position = 8  # After the magic word and the version.
        self._end = min(len(data), MOST_HEADER_BYTES)
        self._values_left = MOST_VALUES

    def header(self) -> Header:
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MOST_ENTRIES:
            raise self._corrupt(
                f"it claims {tensor_count} tensors and {key_count} keys; "
                f"the limit is {MOST_ENTRIES} of each"
            )
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name("key", metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._name("tensor", tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._corrupt("general.alignment is not a power of two")
        return Header(metadata, self._placed(tensors, alignment) if tensors else {})

    def _name(self, what: str, earlier: dict[str, Any]) -> str:
        [length] = self._numbers("Q")
        if length > _MOST_NAME_BYTES:
            raise self._corrupt(f"it claims that a {what}'s name has {length} bytes")
        name = self._data[self._skip(length) : self._position].decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise self._corrupt(f"a {what} has the name {name[:40]!r}")
        if name in earlier:
            raise self._corrupt(f"it has the {what} {name} twice")
        return name

    def _value(self, key: str) -> Any:
        [kind], count = self._numbers("I"), 1
        if is_array := kind == _ARRAY:
            [kind], [count] = self._numbers("I"), self._numbers("Q")
        if kind != _STRING and kind not in _NUMBERS:
            raise self._corrupt(f"{key} has a value of unknown type {kind}")
        self._values_left -= count
        if self._values_left < 0:
            raise self._corrupt(
                f"it claims that {key} has {count} values; a header may have {MOST_VALUES} in all"
            )
        values = (
            self._strings(key, count) if kind == _STRING else self._numbers(_NUMBERS[kind], count)
        )
        return values if is_array else values[0]

    def _strings(self, key: str, count: int) -> list[str]:
        # Elsewhere there are notes and paths, which may be in any encoding and change no answer.
        errors = "strict" if key.startswith("tokenizer.") else "replace"
        # This loop takes most of the time, so it calls nothing of our own.
        data, position, end, read_length = (
            self._data,
            self._position,
            self._end,
            _LENGTH.unpack_from,
        )
        strings = []
        try:
            for _ in range(count):
                start = position + 8
                if start > end or (position := start + read_length(data, position)[0]) > end:
                    raise self._cut_short(max(start, position))
                strings.append(data[start:position].decode("utf-8", errors))
        except UnicodeDecodeError:
            raise self._corrupt(f"{key} is not valid UTF-8") from None
        self._position = position
        return strings

    def _tensor(self, name: str) -> StoredTensor:
        """Its `start` still counts from the end of the header."""
        [rank] = self._numbers("I")
        if not 1 <= rank <= _MOST_DIMENSIONS:
            raise self._corrupt(f"it claims that {name} has {rank} dimensions")
        shape = self._numbers("Q", rank)[::-1]
        [number], [start] = self._numbers("I"), self._numbers("Q")
        if not (kind := TYPES.get(number)):
            raise LoadError(
                f"{self._path} stores {name} as {_type_name(number)}, which hotslot cannot read; "
                "get another quantization, such as Q4_K_M"
            )
        if 0 in shape or shape[-1] % kind.block_size:
            raise self._corrupt(f"{name} has shape {shape}, which {kind.name} cannot hold")
        return StoredTensor(path=self._path, type=kind, shape=tuple(shape), start=start)

    def _placed(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """Requires that the tensors fill the file, which shows most wrong types and shapes."""
        base, end, previous = _padded(self._position, alignment), 0, "the header"
        for name, tensor in sorted(tensors.items(), key=lambda each: each[1].start):
            if tensor.start % alignment:
                raise self._corrupt(f"{name} is not aligned to {alignment} bytes")
            if tensor.start < end:
                raise self._corrupt(f"{name} overlaps {previous}")
            if gap := tensor.start - _padded(end, alignment):
                raise self._corrupt(f"it has a gap of {gap} bytes after {previous}")
            end, previous = tensor.start + tensor.size, name
        if base + end > self._file_bytes:
            raise LoadError(
                f"{self._path} is truncated: it has {self._file_bytes} bytes of {base + end}; "
                "download it again"
            )
        if (extra := self._file_bytes - base - _padded(end, alignment)) > 0:
            raise self._corrupt(f"it has {extra} bytes after its last tensor")
        return {name: replace(each, start=base + each.start) for name, each in tensors.items()}

    def _numbers(self, letter: str, count: int = 1) -> list[Any]:
        layout = struct.Struct(f"<{count}{letter}")
        return list(layout.unpack_from(self._data, self._skip(layout.size)))

    def _skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._cut_short(self._position)
        return start

    def _cut_short(self, needed: int) -> LoadError:
        if needed > MOST_HEADER_BYTES:
            return self._corrupt(
                f"it claims a header of {needed} bytes or more; the limit is {MOST_HEADER_BYTES}"
            )
        return LoadError(f"{self._path} is truncated: it ends inside its header; download it again")

    def _corrupt(self, cause: str) -> LoadError:
        return LoadError(f"{self._path} is corrupt: {cause}")


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _type_name(number: int) -> str:
    import gguf  # Most files never need it, and it is slow to import.

    names = {each.value: each.name for each in gguf.GGMLQuantizationType}
    return names.get(number, f"the unknown tensor type {number}")
