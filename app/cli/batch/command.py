"""The flags of `hotslot batch`, and its run from the input file to the last result."""

import argparse
import logging
import os
import signal
import sqlite3
from contextlib import AbstractAsyncContextManager, closing, suppress
from pathlib import Path

from app.cli.api_client import clean_key
from app.cli.batch.backlog import Backlog
from app.cli.batch.lines import read_lines
from app.cli.batch.output import Output
from app.cli.batch.recorder import Recorder
from app.cli.batch.sender import Sender, Target
from app.cli.batch.targets import REMOTE_CONCURRENCY, own_server, running_server
from app.cli.exiting import exit_now
from app.cli.interruptible import run_interruptibly
from app.config import sources
from app.config.live import LiveConfig
from llm.errors import LoadError

log = logging.getLogger(__name__)

SOME_FAILED, TERMINATED = 4, 128 + signal.SIGTERM
_MAX_CONCURRENCY = 8192
_SETTINGS_WITH_URL = {"model", "api_key", "log_format", "log_level"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hotslot batch [MODEL] -i INPUT -o OUTPUT [--url URL | options of hotslot serve]"
    parser.description = (
        "Loads the models as hotslot serve would, but opens no port. Run the same command again "
        f"to resume. Exits with {SOME_FAILED} if some lines failed, or 1 if it could not finish."
    )
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="INPUT", help="A request a line.")
    add("-o", "--output-file", type=Path, required=True, metavar="OUTPUT", help="A result a line.")
    add(
        "--url",
        help="Use this running server. --model then replaces each line's model, and --api-key "
        "(default: OPENAI_API_KEY) is the key to send.",
    )
    add(
        "--concurrency",
        type=_concurrency,
        metavar="N",
        help=f"Most open requests. Default: twice the slots, or {REMOTE_CONCURRENCY} with --url.",
    )
    add(
        "--retry-seconds",
        type=int,
        default=300,
        metavar="N",
        help="How long to keep trying a server that is busy or gone. Default: %(default)s.",
    )
    add("--retry-failed", action="store_true", help="Also redo the lines that failed before.")
    sources.add_flags(parser)


def run_on_url(flags: argparse.Namespace) -> int:
    settings = sources.read_flags(flags)
    if unused := ["config"] if flags.config else sorted(settings.keys() - _SETTINGS_WITH_URL):
        raise LoadError(f"with --url, --{unused[0].replace('_', '-')} is up to that server")
    key, *others = settings.get("api_key", [os.environ.get("OPENAI_API_KEY", "")])
    if others:
        raise LoadError("with --url, --api-key takes one key")
    try:
        server = running_server(flags.url, clean_key(key))
    except argparse.ArgumentTypeError as error:
        raise LoadError(str(error)) from error
    return _run(flags, server, settings.get("model"))


def run_on_models(flags: argparse.Namespace, config: LiveConfig) -> int:
    return _run(flags, own_server(config), None)


def _run(
    flags: argparse.Namespace, server: AbstractAsyncContextManager[Target], model: str | None
) -> int:
    # The first process of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(TERMINATED))
    try:
        backlog = _read_backlog(flags.input_file, flags.output_file, model)
        with closing(Output(flags.output_file)) as output:
            recorder = Recorder(flags.input_file, output, total=len(backlog))
            output.resume(backlog, flags.retry_failed)
            if output.failed:
                log.info(
                    "%d lines failed in an earlier run; --retry-failed redoes them", output.failed
                )
            for line in backlog.lines(are_bad=True):
                recorder.record_bad_line(line)
            try:
                if any(backlog.lines(are_bad=False)):
                    recorder.log_counts()
                    run_interruptibly(_answer(flags, server, backlog, recorder))
            finally:
                recorder.log_counts()
    except sqlite3.OperationalError as error:
        raise LoadError(f"cannot keep a copy of the input in TMPDIR: {error}") from error
    return SOME_FAILED if output.failed else 0


def _read_backlog(input_path: Path, output_path: Path, model: str | None) -> Backlog:
    backlog = Backlog(read_lines(input_path, model))
    with suppress(OSError):  # The output need not exist yet.
        if output_path.samefile(input_path):
            raise LoadError(f"{output_path} is the input file; name another output file")
    first_bad = next(backlog.lines(are_bad=True), None)
    if first_bad and not any(backlog.lines(are_bad=False)):
        raise LoadError(
            f"{input_path} holds no request. Line {first_bad.number}: {first_bad.fault}. "
            "It must be uncompressed, with one JSON object on each line"
        )
    return backlog


async def _answer(
    flags: argparse.Namespace,
    server: AbstractAsyncContextManager[Target],
    backlog: Backlog,
    recorder: Recorder,
) -> None:
    async with server as target:
        sender = Sender(target, flags.retry_seconds, recorder.record_reply)
        concurrency = flags.concurrency or target.concurrency
        with recorder.showing_progress():
            await sender.send_all(backlog.lines(are_bad=False), concurrency)


def _concurrency(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_CONCURRENCY):
        raise argparse.ArgumentTypeError(f"give a number from 1 to {_MAX_CONCURRENCY}")
    return int(text)
