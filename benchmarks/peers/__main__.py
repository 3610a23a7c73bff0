"""Installs the peers, converts the model for them, and measures all in turn."""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.harness import SMOL, Figures, alternate, markdown, serving
from benchmarks.peers.environment import PeerEnvironment

COLUMNS = {
    "solo.decode_tok_s": "`solo`, tokens/s",
    "chat.output_tok_s": "`chat`, tokens/s",
    "long.first_token_s": "`long`, s",
    "resident_mb": "Peak resident to the end of `chat`, MB",
}


def hotslot(model: str) -> Figures:
    with serving(model) as server:
        figures = server.bench("solo,chat") | {"resident_mb": server.peak_resident_mb()}
        figures |= server.bench("long")
    return {key: figures[key] for key in COLUMNS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="A Llama-architecture model or folder.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/peers"), help="Takes 8 GB.")
    flags = parser.parse_args()
    peers = PeerEnvironment(flags.folder)
    contenders = {
        "hotslot": partial(hotslot, flags.model),
        "llama.cpp": partial(peers.measure, "llama", peers.gguf(flags.model)),
        "OpenVINO GenAI": partial(peers.measure, "openvino", peers.openvino(flags.model)),
    }
    results = alternate(contenders, flags.rounds)
    (flags.folder / "results.json").write_text(json.dumps(results))
    print(markdown(results, COLUMNS))


if __name__ == "__main__":
    main()
