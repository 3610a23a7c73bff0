"""hotslot over HTTP, llama.cpp and ik_llama.cpp in turn, on the same GGUF files."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import Figures, alternate, markdown, serving
from benchmarks.limits import Client
from benchmarks.peers.environment import FOLDER, MIXES, PeerEnvironment
from benchmarks.peers.ik_llama import IkLlama
from benchmarks.workloads import CHAT, LONG, SOLO, SPEEDS, lead, name_of
from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import measure_limits
from llm.backends.cpu.topology import default_threads

SHARE = "solo share"


def measure(client: Client, file: Path) -> Figures:
    """The output matrix must be tied, so that a token reads the whole file."""
    limit = measure_limits(load_kernels(None), default_threads()).bytes_read / file.stat().st_size
    figures = {SOLO: client.solo(), CHAT: client.chat(), LONG: client.long()}
    return figures | {SHARE: 100 * figures[SOLO] / limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A Llama-like model or folder; see benchmarks.random_model.")
    parser.add_argument("--mixes", nargs="+", default=MIXES, help="For llama.cpp's quantizer.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="Where the peers go.")
    parser.add_argument("--ik-llama", type=Path, help="The folder of ik_llama.cpp's binaries.")
    flags = parser.parse_args()
    peers = PeerEnvironment(flags.folder)
    contenders: dict[str, Callable[[], Figures]] = {}
    with ExitStack() as stack:
        for mix in flags.mixes:
            file = peers.gguf(flags.model, mix)
            client = Client(stack.enter_context(serving(str(file))).url, temperature=0)
            contenders[f"{mix}, hotslot"] = partial(measure, client, file)
            contenders[f"{mix}, llama.cpp"] = partial(peers.measure, "llama", file)
            if flags.ik_llama:
                contenders[f"{mix}, ik_llama.cpp"] = IkLlama(flags.ik_llama, file).measure
        results = alternate(contenders, flags.rounds)
    print(markdown(results, SPEEDS | {SHARE: "`solo`, % of the read speed"}))
    multiples = {}
    for mix in flags.mixes:
        ours, *theirs = (row for name, row in results.items() if name.startswith(f"{mix}, "))
        multiples[mix] = {key: lead(key, ours, theirs) for key in SPEEDS}
    print(markdown(multiples, {key: f"{name_of(key)}, times the best peer" for key in SPEEDS}))


if __name__ == "__main__":
    main()
