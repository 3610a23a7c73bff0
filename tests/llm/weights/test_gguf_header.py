"""A GGUF file's header and splits are read, and a faulty one is refused in one line."""

import struct

import gguf
import numpy as np
import pytest

from llm.errors import LoadError
from llm.weights.gguf.file import GgufFile

UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind=UINT32, value=bytes(4)):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name, start=0, shape=(8,), kind=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, start)


def file(*tensors, keys=(), data=32, version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


def write(path, names="abc", edit=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if edit:
        edit(writer)
    for number, name in enumerate(names):
        writer.add_tensor(name, np.full((2, 3), number, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*"))


def refusal(path):
    with pytest.raises(LoadError) as caught:
        GgufFile(path)
    [line] = str(caught.value).splitlines()
    return line


def test_every_type_of_value_is_read(tmp_path):
    values = {
        **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
        **{f"int{bits}": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
        **{"float32": 0.5, "float64": 0.1, "bool": True, "string": "é\n", "array": ["a", "", "é"]},
    }

    def edit(writer):
        writer.add_custom_alignment(256)
        for name, value in values.items():
            getattr(writer, f"add_{name}")(name, value)
        writer.add_array("numbers", [1, -2])

    [path] = write(tmp_path / "m.gguf", edit=edit)
    found = GgufFile(path)
    general = {"general.architecture": "llama", "general.alignment": 256}
    assert found.metadata == general | values | {"numbers": [1, -2]}
    assert found.shapes == dict.fromkeys("abc", (2, 3))
    assert found.read("c").tolist() == [[2] * 3] * 2


def test_harmless_oddities_load(tmp_path):
    keys = [key(b"general.name", STRING, text(b"caf\xe9")), key(b"split.count")]
    (path := tmp_path / "m.gguf").write_bytes(file(tensor(b"a"), keys=keys, version=2))
    assert GgufFile(path).metadata["general.name"] == "caf\ufffd"


FAULTS = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "is a web page": b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><html>",
    "old GGML format": b"tjgg\x03\0\0\0",
    "not a GGUF file: it starts with b'PK": b"PK\x03\x04\n\n\n\n",
    "big-endian": b"GGUF\0\0\0\x03",
    "has GGUF version 1;": file(version=1),
    "has GGUF version 4;": file(version=4),
    "claims 1099511627776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "a key's name has 257 bytes": file(keys=[key(b"k" * 257)]),
    r"a key has the name 'a\nb'": file(keys=[key(b"a\nb")]),
    "the key k twice": file(keys=[key(b"k")] * 2),
    "k has a value of unknown type 13": file(keys=[key(b"k", 13)]),
    "k has a value of unknown type 9": file(keys=[key(b"k", ARRAY, struct.pack("<IQ", ARRAY, 1))]),
    "k has 4611686018427387904 values": file(
        keys=[key(b"k", ARRAY, struct.pack("<IQ", UINT8, 1 << 62))]
    ),
    "claims a header of 1099511627821 bytes": file(
        keys=[key(b"k", STRING, struct.pack("<Q", 1 << 40))]
    ),
    "tokenizer.x is not valid UTF-8": file(keys=[key(b"tokenizer.x", STRING, text(b"\xff"))]),
    "alignment is not a power of two": file(keys=[key(b"general.alignment")]),
    "the tensor a twice": file(tensor(b"a"), tensor(b"a", 32), data=64),
    "a has 5 dimensions": file(tensor(b"a", shape=(1,) * 5)),
    "stores a as the unknown tensor type 99": file(tensor(b"a", kind=99)),
    "stores a as NVFP4": file(tensor(b"a", kind=40)),
    "stores a as Q8_K": file(tensor(b"a", kind=15)),
    "shape [8], which Q4_0 cannot hold": file(tensor(b"a", kind=2)),
    "shape [0, 8]": file(tensor(b"a", shape=(8, 0))),
    "b is not aligned to 32 bytes": file(tensor(b"a"), tensor(b"b", 36), data=96),
    "b overlaps a": file(tensor(b"a", shape=(16,)), tensor(b"b", 32), data=64),
    "a gap of 32 bytes after a": file(tensor(b"a"), tensor(b"b", 64), data=96),
    "has 32 bytes after its last tensor": file(tensor(b"a"), data=64),
    "is truncated: it has 128 bytes of": file(tensor(b"a", shape=(1 << 63,) * 4)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(FAULTS[cause])
    assert cause in refusal(path)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    keys = [key(b"k", ARRAY, struct.pack("<IQ", STRING, 2) + text(b"one") + text(b"two"))]
    whole, path = file(tensor(b"a"), keys=keys), tmp_path / "m.gguf"
    for size in range(4, len(whole)):
        path.write_bytes(whole[:size])
        assert "is truncated" in refusal(path)


def test_a_file_that_is_absent_or_shrinks_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "m.gguf")
    [path] = write(tmp_path / "m.gguf")
    opened = GgufFile(path)
    path.write_bytes(b"GGUF")
    with pytest.raises(LoadError, match="cannot read"):
        opened.read("c")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_split_opens_the_whole(tmp_path, small_first_shard):
    paths = write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    assert len(paths) == (3 if small_first_shard else 2)
    for path in paths:
        whole = GgufFile(path)
        assert (whole.paths, whole.metadata["general.architecture"]) == (paths, "llama")
        assert [whole.read(name)[1, 2].item() for name in whole.shapes] == [0, 1, 2]


def test_a_missing_or_renamed_split_is_refused(tmp_path):
    first, second = write(tmp_path / "m.gguf", split_max_tensors=2)
    renamed = second.rename(tmp_path / "other.gguf")
    assert f"{second} is missing" in refusal(first)
    assert "splits must keep their names" in refusal(renamed)


@pytest.mark.parametrize(
    ("names", "per_split", "taken", "cause"),
    [
        ("abcd", 2, 0, "is not split 2"),
        ("abcde", 3, 1, "is not split 2"),
        ("cdab", 2, 1, "both hold a"),
        ("abcd", 3, 1, "hold 3 tensors"),
    ],
)
def test_a_foreign_split_is_refused(tmp_path, names, per_split, taken, cause):
    first, second = write(tmp_path / "m.gguf", "abcd", split_max_tensors=2)
    write(tmp_path / "other.gguf", names, split_max_tensors=per_split)[taken].replace(second)
    assert cause in refusal(first)
