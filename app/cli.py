"""The `hotslot` command."""

import argparse
import logging
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from app.bench import command as bench
from app.check import check
from app.config.sources import add_flags, read_settings, with_dashed_flags
from app.serve import serve
from llm.devices.gaudi_mode import choose_gaudi_mode
from llm.errors import LoadError

MISMATCH, INTERRUPTED = 3, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hotslot: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hotslot", description="An OpenAI-compatible server for open models.")
    parser.add_argument("--version", action="version", version=f"hotslot {version('hotslot')}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser(
            "serve",
            help="Serve a model.",
            usage="hotslot serve [MODEL] [options]",
            allow_abbrev=False,
            epilog="A flag beats the environment (HOTSLOT_MAX_NUM_SEQS=8), which beats the config "
            "file (max_num_seqs = 8). Numbers may end in k, m, g (decimal) or K, M, G (binary).",
        )
    )
    add_flags(
        commands.add_parser(
            "check",
            help="Check a model's accuracy, batch invariance and speed on this machine.",
            usage="hotslot check [MODEL] [the options of hotslot serve]",
            description="Loads the model as hotslot serve would, compares it with transformers in "
            "fp32 (which needs memory for that copy), and measures its speed. Exits with 3 on a "
            "mismatch, or 1 if it could not run. The HTTP and queue options have no effect here.",
            allow_abbrev=False,
        )
    )
    bench.add_flags(
        commands.add_parser(
            "bench", help="Measure any OpenAI-compatible server.", allow_abbrev=False
        )
    )
    return parser


def main() -> None:
    flags = build_parser().parse_args(with_dashed_flags(sys.argv[1:]))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("app", "pool", "llm"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        if flags.command in ("serve", "check"):
            choose_gaudi_mode(os.environ)
        if flags.command == "serve":
            serve(read_settings(flags, os.environ))
        elif flags.command == "check":
            sys.exit(0 if check(read_settings(flags, os.environ)) else MISMATCH)
        else:
            bench.run(flags)
    except (LoadError, bench.BenchError) as error:
        sys.exit(f"hotslot: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
