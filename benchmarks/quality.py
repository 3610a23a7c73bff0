"""Mean KL divergence from fp32, beside llama.cpp's on the same text."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import SMOL, WIDTHS, markdown
from benchmarks.peers.environment import FOLDER, PeerEnvironment
from llm.backends.device import Device
from llm.check.accuracy import agreement, exact_logits, passages
from llm.check.stepper import Stepper
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from llm.step import Floats, Tokens
from llm.weights.checkpoint import Checkpoint

PASSAGE_TOKENS = 512


def our_logits(model: str, texts: Tokens, **options: Any) -> Iterator[Floats]:
    settings = EngineSettings(model=model, max_model_len=PASSAGE_TOKENS, **options)
    return map(Stepper(RunnerLoader(settings, Device()).load(slot_count=1)).logits, texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="A Llama-architecture model or folder.")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="Where the peers go.")
    flags = parser.parse_args()
    peers, checkpoint = PeerEnvironment(flags.folder), Checkpoint(flags.model)
    checkpoint.fetch_weights()
    texts = passages(checkpoint.tokenizer(), PASSAGE_TOKENS)
    exact, results = list(exact_logits(checkpoint.folder, texts)), {}
    for width, quantization in WIDTHS.items():
        ours = {}
        for cache in ("auto", "int8"):
            found = our_logits(flags.model, texts, quantization=quantization, kv_cache_dtype=cache)
            ours[cache] = agreement(exact, found)
        theirs = agreement(exact, peers.logits(peers.gguf(flags.model, width), texts))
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
