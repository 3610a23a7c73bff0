"""On one GGUF file, how far hotslot and llama.cpp lie from its dequantized weights in fp32."""

import argparse
from pathlib import Path

from benchmarks.harness import markdown
from benchmarks.peers.environment import FOLDER, MIXES, PeerEnvironment
from benchmarks.quality import PASSAGE_TOKENS, our_logits
from llm.check.accuracy import agreement, passages
from llm.weights.checkpoint import Checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="GGUF files in bf16, or Llama-like models.")
    parser.add_argument("--mixes", nargs="+", default=MIXES, help="For llama.cpp's quantizer.")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="Where the peers go.")
    flags = parser.parse_args()
    peers, results = PeerEnvironment(flags.folder), {}
    for model in flags.models:
        for mix in flags.mixes:
            file = peers.gguf(model, mix)
            texts = passages(Checkpoint(str(file)).tokenizer(), PASSAGE_TOKENS)
            exact = list(our_logits(str(file), texts, backend="torch", dtype="float32"))
            ours = agreement(exact, our_logits(str(file), texts))
            theirs = agreement(exact, peers.logits(file, texts))
            results[f"{Path(model).name}, {mix}"] = row = {
                "hotslot, KL": ours.mean_kl,
                "llama.cpp, KL": theirs.mean_kl,
                "hotslot, top-1 %": 100 * ours.top_1,
                "llama.cpp, top-1 %": 100 * theirs.top_1,
            }
    print(markdown(results, {name: name for name in row}))


if __name__ == "__main__":
    main()
