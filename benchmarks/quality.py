"""Mean KL divergence from fp32, beside llama.cpp's on the same text."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import SMOL, WIDTHS, markdown
from benchmarks.peers.environment import FOLDER, PeerEnvironment
from llm.backends.device import Device
from llm.check.accuracy import agreement, exact_logits, passages
from llm.check.stepper import Stepper
from llm.loading import RunnerLoader
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint

PASSAGE_TOKENS = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="A Llama-architecture model or folder.")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="Where the peers go.")
    flags = parser.parse_args()
    peers, checkpoint = PeerEnvironment(flags.folder), Checkpoint(flags.model)
    checkpoint.fetch_weights()
    texts = passages(checkpoint.tokenizer(), PASSAGE_TOKENS)
    exact, results = list(exact_logits(checkpoint.folder, texts)), {}
    with tempfile.TemporaryDirectory() as folder:
        tokens, logits = f"{folder}/tokens.npy", f"{folder}/logits.npy"
        np.save(tokens, texts)
        for width, quantization in WIDTHS.items():
            ours = {}
            for cache in ("auto", "int8"):
                settings = EngineSettings(
                    model=flags.model,
                    quantization=quantization,
                    kv_cache_dtype=cache,
                    max_model_len=PASSAGE_TOKENS,
                )
                stepper = Stepper(RunnerLoader(settings, Device()).load(slot_count=1))
                ours[cache] = agreement(exact, map(stepper.logits, texts))
            peers.script("llama_tools.py", "logits", peers.gguf(flags.model, width), tokens, logits)
            theirs = agreement(exact, np.load(logits))
            results[width] = {
                "hotslot, KL": ours["auto"].mean_kl,
                "With the int8 cache": ours["int8"].mean_kl,
                "llama.cpp, KL": theirs.mean_kl,
                "hotslot, top-1 %": 100 * ours["auto"].top_1,
                "llama.cpp, top-1 %": 100 * theirs.top_1,
            }
    print(markdown(results, {name: name for name in results["bf16"]}))


if __name__ == "__main__":
    main()
