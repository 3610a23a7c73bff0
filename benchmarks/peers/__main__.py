"""Installs the peers, converts the model for them, and measures all in turn."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import SMOL, WIDTHS, Figures, Medians, Server, alternate, markdown, serving
from benchmarks.peers.environment import FOLDER, PeerEnvironment
from benchmarks.peers.ik_llama import PROGRAMS, IkLlama
from benchmarks.workloads import (
    LIMIT,
    MACHINE,
    SPEEDS,
    VECTOR_LIMIT,
    flags_for,
    lead,
    name_of,
    probe,
)
from llm.layers.decoder import Decoder
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint

Contenders = dict[str, Callable[[], Figures]]


class Hotslot:
    """One server for all rounds. Each round first probes the machine."""

    def __init__(self, server: Server, decoder: Decoder, width: str) -> None:
        self._server, self._decoder, self._width = server, decoder, width
        self._is_fresh = True

    def measure(self) -> Figures:
        figures = probe(self._decoder, self._width)
        speeds = self._server.bench("solo,chat")
        if self._is_fresh:  # Later peaks would include `long` and the cached prompts.
            figures["resident_mb"], self._is_fresh = self._server.peak_resident_mb(), False
        speeds |= self._server.bench("long")
        return figures | {key: speeds[key] for key in SPEEDS}


def peers_at(width: str, model: str, peers: PeerEnvironment, ik_llama: Path | None) -> Contenders:
    gguf = peers.gguf(model, width)
    contenders: Contenders = {
        "llama.cpp": partial(peers.measure, "llama", gguf),
        "OpenVINO GenAI": partial(peers.measure, "openvino", peers.openvino(model, width)),
    }
    if ik_llama:
        contenders["ik_llama.cpp"] = IkLlama(ik_llama, gguf).measure
    return contenders


def print_tables(results: dict[str, Medians], widths: list[str]) -> None:
    speeds, multiples = {}, {}
    for width in widths:
        rows = {name: row for name, row in results.items() if name.startswith(f"{width}, ")}
        ours, *theirs = rows.values()
        limits = {
            f"{width}, {name}": {key: ours[f"{name} {key}"] for key in SPEEDS}
            for name in (LIMIT, VECTOR_LIMIT)
            if f"{name} bf16" in ours
        }
        speeds |= rows | limits
        for name, row in ({f"{width}, hotslot": ours} | limits).items():
            multiples[name] = {key: lead(key, row, theirs) for key in SPEEDS}
    print(markdown(speeds, SPEEDS | {"resident_mb": "Peak resident to the end of `chat`, MB"}))
    print(markdown(multiples, {key: f"{name_of(key)}, times the best peer" for key in SPEEDS}))
    probes = {f"Before {width}": results[f"{width}, hotslot"] for width in widths}
    print(markdown(probes, {key: heading for key, heading in MACHINE.items() if key in ours}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="A Llama-architecture model or folder.")
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="For the peers. Takes 8 GB.")
    parser.add_argument("--ik-llama", type=Path, help="The folder of ik_llama.cpp's binaries.")
    parser.add_argument("--plot", type=Path, default=FOLDER / "peers.png")
    flags = parser.parse_args()
    if flags.ik_llama and not all((flags.ik_llama / each).exists() for each in PROGRAMS):
        parser.error(f"{flags.ik_llama} must hold {' and '.join(PROGRAMS)}")
    peers, model = PeerEnvironment(flags.folder), flags.model
    decoder = describe(read_config(Checkpoint(model)))
    contenders: Contenders = {}
    with ExitStack() as stack:
        for width in flags.widths:
            server = stack.enter_context(serving(model, *flags_for(width)))
            contenders[f"{width}, hotslot"] = Hotslot(server, decoder, width).measure
            for name, measure in peers_at(width, model, peers, flags.ik_llama).items():
                contenders[f"{width}, {name}"] = measure
        results = alternate(contenders, flags.rounds)
    print_tables(results, flags.widths)
    flags.plot.parent.mkdir(parents=True, exist_ok=True)
    bars = {name: {key: row[key].samples for key in SPEEDS} for name, row in results.items()}
    peers.script("plot.py", Path(model).name, json.dumps(bars), flags.plot)


if __name__ == "__main__":
    main()
