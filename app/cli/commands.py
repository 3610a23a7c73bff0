"""Parses the command line, runs a subcommand, and exits with its status."""

import argparse
import os
import sys
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from app.cli.api_client import RemoteError
from app.cli.batch import command as batch
from app.cli.bench import command as bench
from app.cli.chat import command as chat
from app.cli.check import check
from app.cli.exiting import exit_now
from app.cli.other_servers.translation import translate
from app.cli.serve import serve
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.config.sources import add_flags, read_environment, read_flags, with_dashed_flags
from app.log_stream import take_over_stderr
from app.logs import report_fatal_error, set_up_logs
from app.ovms import export
from llm.backends.hpu.mode import choose_gaudi_mode
from llm.errors import LoadError

FAILED, BAD_FLAGS, MISMATCH, INTERRUPTED = 1, 2, 3, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("argument command"):
            message += "; to serve a model, use hotslot serve MODEL"
        self.exit(BAD_FLAGS, f"hotslot: {message} (see --help)\n")

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        """A command that has the settings of `hotslot serve` takes other servers' flags too."""
        own_flags = self._option_string_actions  # argparse has no public list of them.
        if "--max-model-len" not in own_flags:
            return super().parse_known_args(args, namespace)
        translation = translate(list(args or ()), own_flags)
        problems = translation.problems
        if problems and not {"-h", "--help"} & {*translation.arguments}:
            heading = [f"{len(problems)} flags need a change:"] if len(problems) > 1 else []
            self.exit(BAD_FLAGS, "hotslot: " + "\n  ".join(heading + problems) + "\n")
        flags, unknown = super().parse_known_args(translation.arguments, namespace)
        flags.translation, flags.translated = translation, list(translation.settings.values())
        return flags, unknown


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hotslot", description="An OpenAI-compatible server for open models.")
    parser.add_argument("--version", action="version", version=f"hotslot {version('hotslot')}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser(
            "serve",
            help="Serve a model, or those of a config file.",
            usage="hotslot serve [MODEL] [options]",
            description="Serves a model over an OpenAI-compatible API. No option is required.",
            allow_abbrev=False,
            epilog="A flag beats the environment (HOTSLOT_MAX_NUM_SEQS=8), which beats the config "
            "file (max_num_seqs = 8). Numbers may end in k, m, g (decimal) or K, M, G (binary). "
            "The common flags of vllm serve and llama-server work too, such as -m, -hf, -c, -np "
            "and -tp. docs/vllm.md and docs/llama-cpp.md list them.",
        )
    )
    add_flags(
        commands.add_parser(
            "check",
            help="Check a model's accuracy, batch invariance and speed on this machine.",
            usage="hotslot check [MODEL] [the options of hotslot serve]",
            description="Loads the model as hotslot serve would, compares it with a copy in fp32 "
            "(which needs memory too), and measures its speed. transformers runs that copy, or "
            "for a GGUF or quantized model the torch back end. Exits with 3 on a mismatch, or 1 "
            "if it could not run. The HTTP and queue options have no effect here.",
            allow_abbrev=False,
        )
    )
    batch.add_flags(
        commands.add_parser(
            "batch", help="Answer a file of requests in OpenAI's batch format.", allow_abbrev=False
        )
    )
    chat.add_flags(
        commands.add_parser("chat", help="Chat with a running server.", allow_abbrev=False)
    )
    bench.add_flags(
        commands.add_parser(
            "bench", help="Measure any OpenAI-compatible server.", allow_abbrev=False
        )
    )
    export.add_flags(
        commands.add_parser(
            "export", help="Write a model and its config files to a folder.", allow_abbrev=False
        )
    )
    return parser


def main() -> None:
    _open_closed_streams()
    parser = build_parser()
    flags, unknown = parser.parse_known_args(with_dashed_flags(sys.argv[1:]))
    if unknown:  # Only the first is shown: what follows a misspelt flag may be a key.
        parser.error(f"unrecognized argument: {unknown[0].partition('=')[0]}")
    if flags.command == "serve":
        take_over_stderr()
    set_up_logs("text")
    try:
        status = _run(flags)
    except (LoadError, RemoteError) as error:
        report_fatal_error(error)
        status = FAILED
    except KeyboardInterrupt:
        status = INTERRUPTED
    exit_now(status)


def _open_closed_streams() -> None:
    """Python has None for a stream that was closed, and a socket would take its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def _run(flags: argparse.Namespace) -> int:
    if run := {"chat": chat.run, "bench": bench.run, "export": export.run}.get(flags.command):
        run(flags)
        return 0
    choose_gaudi_mode(os.environ)
    given = read_environment(os.environ) | read_flags(flags)
    set_up_logs(given.get("log_format", "text"), given.get("log_level", "info"))
    if flags.command == "batch" and flags.url is not None:
        flags.translation.log_notes()
        return batch.run_on_url(flags)
    config = LiveConfig(partial(resolve_config, flags, os.environ))
    set_up_logs(config.first.settings.log_format, config.first.settings.log_level)
    flags.translation.log_notes()
    if flags.command == "batch":
        return batch.run_on_models(flags, config)
    if flags.command == "check":
        verdicts = list(map(check, config.first.models.values()))
        return 0 if all(verdicts) else MISMATCH
    serve(config)
    return 0
