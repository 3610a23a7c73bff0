"""Builds of the kernels and types of cache, side by side at each weight width."""

import argparse
from contextlib import ExitStack
from functools import partial
from itertools import product

from benchmarks.harness import SMOL, WIDTHS, alternate, markdown, serving
from benchmarks.workloads import SPEEDS, lead, name_of
from llm.backends.cpu.library import supported_instruction_sets


def main() -> None:
    best = supported_instruction_sets()[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", default=[best], help="Each is BUILD or BUILD:int8.")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="solo,chat,long", help="Default: %(default)s.")
    flags = parser.parse_args()
    with ExitStack() as stack:
        contenders = {}
        for width, each in product(flags.widths, flags.builds):
            build, _, cache = each.partition(":")
            options = ["--instruction-set", build, "--kv-cache-dtype", cache or "auto"]
            started = serving(flags.model, "--quantization", WIDTHS[width], *options)
            name = f"{width}, `{build}`" + (f", {cache} cache" if cache else "")
            contenders[name] = partial(stack.enter_context(started).bench, flags.only)
        results = alternate(contenders, flags.rounds)
    first = next(iter(results.values()))
    columns = {key: heading for key, heading in SPEEDS.items() if key in first}
    print(markdown(results, columns))
    leads = {
        name: {key: lead(key, row, [first]) for key in columns} for name, row in results.items()
    }
    print(markdown(leads, {key: f"{name_of(key)}, times the first row" for key in columns}))


if __name__ == "__main__":
    main()
