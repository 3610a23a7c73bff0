"""Embeds 1,000 passages of mixed length: hotslot over HTTP, and its peers in their own process.

A short heat finds the fastest peer that is accurate, since the slowest take many minutes a round.
"""

import argparse
import base64
import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Figures, Median, alternate, markdown, serving
from benchmarks.peers.environment import PeerEnvironment
from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import measure_peaks
from llm.backends.cpu.topology import default_threads
from llm.layers.block import declared
from llm.models.config import read_config
from llm.models.registry import describe_network
from llm.ops.encoder_attention import EncoderAttentionSpec
from llm.step import Floats
from llm.weights.checkpoint import Checkpoint
from llm.weights.specs import Matrix

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
PASSAGES = 1000
FEWEST_WORDS, MOST_WORDS = 5, 150
CLIENTS, INPUTS_A_REQUEST = 4, 32
SAMPLE_EVERY = 16
# A contender whose embeddings of the sample are all this close to the first peer's is accurate.
LEAST_COSINE = 0.999
PEERS = {
    "sentence-transformers, fp32": "torch_fp32",
    "sentence-transformers, bf16": "torch_bf16",
    "ONNX Runtime": "onnx_runtime",
    "ONNX Runtime, int8": "onnx_runtime_int8",
    "OpenVINO": "openvino",
    "OpenVINO, int8 weights": "openvino_int8_weights",
    "OpenVINO, int8": "openvino_int8",
}
PEER_PACKAGES = ["sentence-transformers", "onnx", "onnxruntime", "openvino", "nncf"]
OURS = {"hotslot": "none", "hotslot, int8": "int8"}
COLUMNS = {
    "rate": "Passages/s",
    "ratio": "Times the best peer",
    "share": "% of the peak",
    "error": "Worst 1 - cosine, in millionths",
}
HEAT_COLUMNS = {"rate": COLUMNS["rate"], "size": "Best batch size", "error": COLUMNS["error"]}


def make_passages(count: int) -> list[str]:
    """Runs of words from Python's manual."""
    text = " ".join(topics[name] for name in sorted(topics))
    words = [word for word in text.split() if any(map(str.isalpha, word))]
    draws = random.Random(0)
    starts = (draws.randrange(len(words) - MOST_WORDS) for _ in range(count))
    return [" ".join(words[at : at + draws.randint(FEWEST_WORDS, MOST_WORDS)]) for at in starts]


def count_operations(checkpoint: Checkpoint, passages: list[str]) -> float:
    """The multiplications and additions of all layers' matmuls and attention, with no padding."""
    config = read_config(checkpoint)
    layers = describe_network(config).layers
    encoded = checkpoint.tokenizer()(passages, truncation=True, max_length=config.default_context)
    weights = sum(matrix.active_weights for matrix in declared(Matrix, layers))
    for_each_key = sum(s.multiplications_per_key for s in declared(EncoderAttentionSpec, layers))
    return sum(2.0 * n * (weights + n * for_each_key) for n in map(len, encoded["input_ids"]))


def embed(url: str, passages: list[str]) -> list[Floats]:
    body = {"input": passages, "encoding_format": "base64", "truncate_prompt_tokens": -1}
    with urllib.request.urlopen(f"{url}/v1/embeddings", json.dumps(body).encode()) as response:
        items = json.load(response)["data"]
    return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items]


class Contest:
    """One model's contenders. The first peer's embeddings are the reference."""

    def __init__(self, model: str, passages: list[str], scratch: Path) -> None:
        self._checkpoint = Checkpoint(model)
        self._checkpoint.fetch_weights()
        self._passages = passages
        self._operations = count_operations(self._checkpoint, passages)
        self._scratch = scratch
        self._reference: Floats | None = None
        self._peaks = np.zeros(2)  # In bf16 and in int8.
        (scratch / "passages.json").write_text(json.dumps(passages))
        (scratch / "sample.json").write_text(json.dumps(passages[::SAMPLE_EVERY]))

    def ours(self, name: str, url: str) -> Figures:
        passages = self._passages
        starts = range(0, len(passages), INPUTS_A_REQUEST)
        batches = [passages[at : at + INPUTS_A_REQUEST] for at in starts]
        # The highest so far, so that a probe that was slowed cannot flatter the share.
        self._peaks = np.maximum(self._peaks, measure_peaks(load_kernels(None), default_threads()))
        embed(url, batches[0])  # Warms the server up, as each peer warms itself up.
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            replies = list(clients.map(partial(embed, url), batches))
        seconds = time.perf_counter() - started
        peak = self._peaks[1 if OURS[name] == "int8" else 0]
        figures = {
            "rate": len(passages) / seconds,
            "share": 100 * self._operations / seconds / peak,
        }
        return figures | self._error(np.concatenate(replies)[::SAMPLE_EVERY])

    def peer(self, environment: PeerEnvironment, name: str, batch_size: float) -> Figures:
        arguments = (PEERS[name], self._checkpoint.folder, self._scratch, int(batch_size))
        return json.loads(environment.script("embedders.py", *arguments).splitlines()[-1])

    def heat(self, environment: PeerEnvironment, name: str) -> Figures:
        figures = self.peer(environment, name, batch_size=0)
        embeddings = np.load(self._scratch / "embeddings.npy")
        if self._reference is None:
            self._reference = embeddings
        return figures | self._error(embeddings)

    def _error(self, embeddings: Floats) -> Figures:
        if (reference := self._reference) is None:
            return {}
        lengths = np.linalg.norm(embeddings, axis=1) * np.linalg.norm(reference, axis=1)
        return {"error": 1e6 * float(1 - ((embeddings * reference).sum(axis=1) / lengths).min())}


def best_peer(contest: Contest, environment: PeerEnvironment) -> dict[str, Callable[[], Figures]]:
    heat = alternate({name: partial(contest.heat, environment, name) for name in PEERS}, rounds=1)
    print(markdown(heat, HEAT_COLUMNS), flush=True)
    accurate = (name for name in heat if heat[name]["error"] <= 1e6 * (1 - LEAST_COSINE))
    best = max(accurate, key=lambda name: heat[name]["rate"])
    return {best: partial(contest.peer, environment, best, heat[best]["size"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Encoders with mean pooling.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passages", type=int, default=PASSAGES)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/embedding-peers"))
    flags = parser.parse_args()
    environment = None if flags.no_peers else PeerEnvironment(flags.folder, PEER_PACKAGES)
    for model in flags.models:
        print(f"{model}\n")
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            contest, ours = Contest(model, make_passages(flags.passages), scratch), {}
            peer = best_peer(contest, environment) if environment else {}
            for name, quantization in OURS.items():
                server = stack.enter_context(serving(model, "--quantization", quantization))
                ours[name] = partial(contest.ours, name, server.url)
            results = alternate(ours | peer, flags.rounds)
        for name, best in product(ours, peer):
            rounds = zip(results[name]["rate"].samples, results[best]["rate"].samples, strict=True)
            results[name]["ratio"] = Median(own / theirs for own, theirs in rounds)
        print(markdown(results, COLUMNS), flush=True)


if __name__ == "__main__":
    main()
