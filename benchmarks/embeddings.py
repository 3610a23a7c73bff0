"""Embeds 1,000 passages of mixed length: hotslot over HTTP, and its peers in their own process."""

import argparse
import base64
import json
import random
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Figures, Medians, alternate, markdown, serving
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
# A contender whose embeddings are all this close to the first peer's has equal accuracy.
LEAST_COSINE = 0.999
PEERS = {
    "sentence-transformers, fp32": "torch_fp32",
    "sentence-transformers, bf16": "torch_bf16",
    "ONNX Runtime": "onnx_runtime",
    "OpenVINO": "openvino",
}
PEER_PACKAGES = ["sentence-transformers", "onnx", "onnxruntime", "openvino"]
OURS = {"hotslot": "none", "hotslot, int8": "int8"}
COLUMNS = {
    "rate": "Passages/s",
    "error": "Worst 1 - cosine, in millionths",
    "ratio": "Times the best peer",
    "share": "% of the peak",
}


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


class Trial:
    """One model's contenders. Each leaves its latest embeddings, to be compared afterwards."""

    def __init__(self, model: str, passages: list[str], scratch: Path) -> None:
        self.embeddings: dict[str, Floats] = {}
        self._checkpoint = Checkpoint(model)
        self._checkpoint.fetch_weights()
        self._passages = passages
        self._operations = count_operations(self._checkpoint, passages)
        self._scratch = scratch
        (scratch / "passages.json").write_text(json.dumps(passages))

    def ours(self, name: str, url: str) -> Figures:
        passages = self._passages
        starts = range(0, len(passages), INPUTS_A_REQUEST)
        batches = [passages[at : at + INPUTS_A_REQUEST] for at in starts]
        bf16_peak, int8_peak = measure_peaks(load_kernels(None), default_threads())
        embed(url, batches[0])  # Warms the server up, as each peer warms itself up.
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            replies = list(clients.map(partial(embed, url), batches))
        seconds = time.perf_counter() - started
        self.embeddings[name] = np.concatenate(replies)
        peak = int8_peak if OURS[name] == "int8" else bf16_peak
        return {"rate": len(passages) / seconds, "share": 100 * self._operations / seconds / peak}

    def peer(self, name: str, environment: PeerEnvironment) -> Figures:
        arguments = (PEERS[name], self._checkpoint.folder, self._scratch)
        seconds = float(environment.script("embedders.py", *arguments).splitlines()[-1])
        self.embeddings[name] = np.load(self._scratch / "embeddings.npy")
        return {"rate": len(self._passages) / seconds}


def compared(results: dict[str, Medians], embeddings: dict[str, Floats]) -> dict[str, Figures]:
    """Adds each contender's accuracy, and its speed over that of the best accurate peer."""
    if not (peers := [name for name in PEERS if name in results]):
        return {name: dict(figures) for name, figures in results.items()}
    units = {name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in embeddings.items()}
    cosines = {name: float((x * units[peers[0]]).sum(axis=1).min()) for name, x in units.items()}
    best = max(results[name]["rate"] for name in peers if cosines[name] >= LEAST_COSINE)
    return {
        name: {**figures, "error": 1e6 * (1 - cosines[name]), "ratio": figures["rate"] / best}
        for name, figures in results.items()
    }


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
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            trial, contenders = Trial(model, make_passages(flags.passages), scratch), {}
            for name, quantization in OURS.items():
                server = stack.enter_context(serving(model, "--quantization", quantization))
                contenders[name] = partial(trial.ours, name, server.url)
            if environment:
                contenders |= {name: partial(trial.peer, name, environment) for name in PEERS}
            rows = compared(alternate(contenders, flags.rounds), trial.embeddings)
        print(f"{model}\n\n{markdown(rows, COLUMNS)}")


if __name__ == "__main__":
    main()
