"""Loads seeded mutations of a GGUF file's header under a cap on memory: FILE COUNT

It prints one line of JSON for each. A load that succeeds must agree with the `gguf` package about
what the file holds, and must then compute a step.
"""

import json
import random
import resource
import sys
import time
from pathlib import Path

import gguf
import numpy as np

from llm.backends.device import Device
from llm.check.stepper import Stepper
from llm.errors import LoadError
from llm.loading import load_model
from llm.settings import EngineSettings
from llm.weights.gguf.file import GgufFile
from llm.weights.quantized import dense

SPARE_ADDRESSES = 2 << 30
NUMBERS = [0, 1, 2, 3, 31, 33, 255, 1 << 16, 1 << 31, 1 << 40, 1 << 63, (1 << 64) - 1]


def pieces_of(path):
    """The start and size of each length, name, type and value. A list counts with its first few."""
    reader = gguf.GGUFReader(path)
    pieces = [(0, 4)]
    for field in [*reader.fields.values(), *(each.field for each in reader.tensors)]:
        start = int(field.offset)
        for part in field.parts[:9]:
            pieces.append((start, part.nbytes))
            start += part.nbytes
    return [piece for piece in pieces if piece[1]]


def mutated(whole, pieces, rng):
    data, (start, size) = bytearray(whole), rng.choice(pieces)
    at = start + rng.randrange(size)
    match rng.choice(["bit", "bit", "byte", "number", "number", "insert", "remove", "cut"]):
        case "bit":
            data[at] ^= 1 << rng.randrange(8)
        case "byte":
            data[at] = rng.randrange(256)
        case "number":
            width = min(size, 8)
            data[start : start + width] = rng.choice(NUMBERS).to_bytes(8, "little")[:width]
        case "insert":
            data[at:at] = rng.randbytes(rng.choice([1, 4, 32]))
        case "remove":
            del data[at : at + rng.choice([1, 4, 32])]
        case "cut":
            del data[at:]
    return data


def load(path):
    sizes = {"max_model_len": 32, "kv_cache_memory_bytes": 1 << 22, "threads": 1}
    settings = EngineSettings(model=str(path), device="cpu", enforce_eager=True, **sizes)
    runner = load_model(settings, Device(), slot_count=1).engine.core.runner
    assert Stepper(runner).logits(np.arange(5, dtype=np.int32)).shape[0] == 5
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert list(ours.shapes) == [each.name for each in theirs.tensors]
    for each in theirs.tensors:
        expected = gguf.dequantize(each.data, each.tensor_type)
        np.testing.assert_array_equal(dense(ours.read(each.name)).float(), expected)
    for key, value in ours.metadata.items():
        if not isinstance(value, str | list):
            np.testing.assert_equal(value, theirs.fields[key].contents())


def main():
    source, count = Path(sys.argv[1]), int(sys.argv[2])
    whole, pieces = source.read_bytes(), pieces_of(source)
    load(source)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_ADDRESSES,) * 2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(count):
        path, refusal, started = source.with_name(f"{seed}.gguf"), None, time.process_time()
        path.write_bytes(mutated(whole, pieces, random.Random(seed)))
        try:
            load(path)
        except LoadError as error:
            refusal = str(error)
        path.unlink()
        grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        costs = {"cpu_s": time.process_time() - started, "grown_mb": grown_kb / 1024}
        print(json.dumps({"seed": seed, "refusal": refusal} | costs), flush=True)


main()
