"""Builds of the kernels and types of cache, side by side at each weight width."""

import argparse
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import SMOL, WIDTHS, alternate, markdown, serving
from llm.backends.cpu.library import supported_instruction_sets

COLUMNS = {
    "solo.decode_tok_s": "`solo`, tokens/s",
    "chat.output_tok_s": "`chat`, tokens/s",
    "long.first_token_s": "`long`, s",
}


def main() -> None:
    best = supported_instruction_sets()[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", default=[best], help="Each is BUILD or BUILD:int8.")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    results = {}
    for width in flags.widths:
        with ExitStack() as stack:
            contenders = {}
            for each in flags.builds:
                build, _, cache = each.partition(":")
                options = ["--instruction-set", build, "--kv-cache-dtype", cache or "auto"]
                started = serving(flags.model, "--quantization", WIDTHS[width], *options)
                name = f"{width}, `{build}`" + (f", {cache} cache" if cache else "")
                contenders[name] = partial(stack.enter_context(started).bench, "solo,chat,long")
            results |= alternate(contenders, flags.rounds)
    print(markdown(results, COLUMNS))


if __name__ == "__main__":
    main()
