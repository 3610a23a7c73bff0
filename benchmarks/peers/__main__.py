"""Installs the peers, converts the model for them, and measures all in turn."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import SMOL, WIDTHS, Figures, alternate, markdown, serving
from benchmarks.peers.environment import FOLDER, PeerEnvironment

SPEEDS = {
    "solo.decode_tok_s": "`solo`, tokens/s",
    "chat.output_tok_s": "`chat`, tokens/s",
    "long.first_token_s": "`long`, s",
}
PEERS = ("llama.cpp", "OpenVINO GenAI")


def hotslot(model: str, width: str) -> Figures:
    with serving(model, "--quantization", WIDTHS[width]) as server:
        figures = server.bench("solo,chat")
        resident = server.peak_resident_mb()
        figures |= server.bench("long")
    return {key: figures[key] for key in SPEEDS} | {"resident_mb": resident}


def lead(results: dict[str, Figures], width: str) -> Figures:
    """How many times as fast as the better peer."""

    def speed(engine: str, key: str) -> float:
        figure = results[f"{width}, {engine}"][key]
        return figure if key.endswith("tok_s") else 1 / figure

    return {key: speed("hotslot", key) / max(speed(peer, key) for peer in PEERS) for key in SPEEDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="A Llama-architecture model or folder.")
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="For the peers. Takes 8 GB.")
    parser.add_argument("--plot", type=Path, default=FOLDER / "peers.png")
    flags = parser.parse_args()
    peers, model = PeerEnvironment(flags.folder), flags.model
    contenders: dict[str, Callable[[], Figures]] = {}
    for width in flags.widths:
        contenders |= {
            f"{width}, hotslot": partial(hotslot, model, width),
            f"{width}, {PEERS[0]}": partial(peers.measure, "llama", peers.gguf(model, width)),
            f"{width}, {PEERS[1]}": partial(
                peers.measure, "openvino", peers.openvino(model, width)
            ),
        }
    results = alternate(contenders, flags.rounds)
    print(markdown(results, SPEEDS | {"resident_mb": "Peak resident to the end of `chat`, MB"}))
    leads = {width: lead(results, width) for width in flags.widths}
    print(markdown(leads, {key: f"`{key.split('.')[0]}`, times the better peer" for key in SPEEDS}))
    flags.plot.parent.mkdir(parents=True, exist_ok=True)
    peers.script("plot.py", Path(model).name, json.dumps(results), flags.plot)


if __name__ == "__main__":
    main()
