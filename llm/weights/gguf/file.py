"""A GGUF model's metadata and tensors, from one file or from all the splits of one."""

import logging
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from llm.errors import LoadError, first_line
from llm.weights.gguf.header import Header, StoredTensor, read_header
from llm.weights.gguf.types import FLOAT16, FLOATS, FORMATS
from llm.weights.gguf.widening import is_widened, widen, widened_block_bytes
from llm.weights.gguf_names import splits_of
from llm.weights.quantized import Quantized, Weight

log = logging.getLogger(__name__)

_CHECKED_AT_ONCE = 1 << 18


class GgufFile:
    """`path` may be any split. The others must lie beside it.

    If its `header` is given, a file in one piece need not be on disk until a tensor is read.
    """

    def __init__(self, path: Path | str, header: Header | None = None) -> None:
        headers = {Path(path): header} if header else _read_splits(Path(path))
        self.paths = list(headers)
        self.metadata: Mapping[str, Any] = headers[self.paths[0]].metadata
        self._tensors = _joined_tensors(headers)
        self.shapes: Mapping[str, tuple[int, ...]] = {
            name: each.shape for name, each in self._tensors.items()
        }
        self.types: Mapping[str, str] = {
            name: each.type.name for name, each in self._tensors.items()
        }
        self._fits_bfloat16: dict[str, bool] = {}
        self._has_widened = False
        # A stack's experts share one, since each mapping holds a file descriptor.
        self._mappings: WeakValueDictionary[str, mmap.mmap] = WeakValueDictionary()

    def read(self, name: str, index: int | None = None) -> Weight:
        """The tensor is mapped for as long as a result lives, and then its pages are released.

        `index` picks one matrix of a stack. Some types are converted as they are read, so
        `read(name, index)` can be far cheaper than `read(name)[index]`.
        """
        kind, shape, rows = self._tensors[name].type, self.shapes[name], self._rows(name)
        if index is not None:
            shape, rows = shape[1:], rows[index]
        if kind.name == "F16" and len(shape) > 1:
            if self._is_exact_in_bfloat16(name):
                return rows.view(torch.float16).bfloat16()
            if shape[-1] % FLOAT16.block_size == 0:
                return Quantized(FLOAT16, rows.view(*rows.shape[:-1], -1, FLOAT16.block_bytes))
        if kind.name in FLOATS:
            return rows.view(FLOATS[kind.name])
        blocks = rows.view(*shape[:-1] or (1,), -1, kind.block_bytes)
        if is_widened(kind):
            self._log_widening()
        weight = widen(kind, blocks) if is_widened(kind) else Quantized(FORMATS[kind.name], blocks)
        return weight if len(shape) > 1 else weight.dequantize()[0]

    def loaded_bytes(self, name: str) -> int:
        """Codes stay as they are or are widened, and floats take 16 bits."""
        stored = self._tensors[name]
        kind, blocks = stored.type, stored.size // stored.type.block_bytes
        if kind.name in FLOATS:
            return 2 * blocks
        return blocks * widened_block_bytes(kind) if is_widened(kind) else stored.size

    def _rows(self, name: str) -> Tensor:
        """The tensor's bytes, as [..., byte]."""
        stored = self._tensors[name]
        mapping = self._mappings[name] = self._mappings.get(name) or _map(stored)
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=len(mapping) - stored.size)
        return data.view(*stored.shape[:-1], -1)

    def _is_exact_in_bfloat16(self, name: str) -> bool:
        """It is, if the file was converted from a bfloat16 model."""
        if name not in self._fits_bfloat16:
            pieces = torch.split(self._rows(name).view(-1).view(torch.float16), _CHECKED_AT_ONCE)
            self._fits_bfloat16[name] = all(
                torch.equal(each.bfloat16().half().view(torch.int16), each.view(torch.int16))
                for each in pieces
            )
        return self._fits_bfloat16[name]

    def _log_widening(self) -> None:
        if self._has_widened:
            return
        self._has_widened = True
        tensors = [each for each in self._tensors.values() if is_widened(each.type)]
        wide = {kind: widened_block_bytes(kind) for kind in {each.type for each in tensors}}
        log.warning(
            "Widening the %s weights without rounding, since no kernel reads them: "
            "%.2f GiB in the file take %.2f GiB of memory",
            ", ".join(sorted(kind.name for kind in wide)),
            sum(each.size for each in tensors) / 2**30,
            sum(each.size // each.type.block_bytes * wide[each.type] for each in tensors) / 2**30,
        )


def _read_splits(path: Path) -> dict[Path, Header]:
    given = read_header(path)
    # Merging splits leaves a count of zero.
    if (count := given.metadata.get("split.count", 0)) in (0, 1):
        return {path: given}
    names = splits_of(path.name)
    if len(names) != count or path.name not in names:
        raise LoadError(
            f"{path} is one of {count!r:.20} splits, but its name does not say so; "
            "splits must keep their names, like model-00001-of-00003.gguf"
        )
    headers = {}
    for number, split in enumerate(map(path.with_name, names)):
        if not split.exists():
            raise LoadError(f"{split} is missing; all {count} splits must be in one folder")
        headers[split] = given if split == path else read_header(split)
        total = given.metadata.get("split.tensors.count")
        expected = {"split.no": number, "split.count": count, "split.tensors.count": total}
        if any(headers[split].metadata.get(key) != value for key, value in expected.items()):
            raise LoadError(f"{split} is not split {number + 1} of the model in {path.name}")
    return headers


def _joined_tensors(headers: dict[Path, Header]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path, header in headers.items():
        if both := tensors.keys() & header.tensors.keys():
            raise LoadError(
                f"{path} and {tensors[min(both)].path.name} both hold {min(both)}, "
                "so they are not splits of one file"
            )
        tensors |= header.tensors
    path, header = next(iter(headers.items()))
    if len(headers) > 1 and header.metadata.get("split.tensors.count") != len(tensors):
        raise LoadError(
            f"{path} and the splits beside it hold {len(tensors)} tensors, which is not the "
            "number in their headers, so they are not splits of one file"
        )
    return tensors


def _map(stored: StoredTensor) -> mmap.mmap:
    skipped = stored.start % mmap.ALLOCATIONGRANULARITY
    try:
        with stored.path.open("rb") as file:
            # torch has no read-only tensors. A private mapping keeps writes from the file.
            return mmap.mmap(
                file.fileno(),
                skipped + stored.size,
                access=mmap.ACCESS_COPY,
                offset=stored.start - skipped,
            )
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {stored.path}: {first_line(error)}") from error
