"""Writes each line's result, and tells the user of progress and failures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from app.cli.api_client import without_controls
from app.cli.batch.lines import Line
from app.cli.batch.output import LineError, Output, Response, Result
from llm.progress import bar_replacement

log = logging.getLogger(__name__)

_MOST_LOGGED_FAILURES = 20
_QUOTE_LIMIT = 300


class Recorder:
    def __init__(self, input_path: Path, output: Output, total: int) -> None:
        self._input_path = input_path
        self._output = output
        self._total = total
        self._bar = tqdm(disable=True)
        self._new_failures = 0

    def record_bad_line(self, line: Line) -> None:
        error = LineError("invalid_line", f"Line {line.number}: {line.fault}")
        self._output.append(Result(id=line.id, custom_id=line.custom_id, error=error))
        self._log_failure(line, str(line.fault))

    def record_reply(self, line: Line, response: Response) -> None:
        result = Result(id=line.id, custom_id=line.custom_id, response=response)
        self._output.append(result)
        if result.has_failed:
            self._log_failure(line, f"{response.status_code} {_message_of(response)}")
        self._bar.update()

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        done = self._output.succeeded + self._output.failed
        kind = bar_replacement() or tqdm
        self._bar = kind(desc="Answering", unit="line", total=self._total, initial=done)
        with self._bar, logging_redirect_tqdm():
            yield

    def log_counts(self) -> None:
        succeeded, failed = self._output.succeeded, self._output.failed
        left = self._total - succeeded - failed
        log.info("Lines: %d succeeded, %d failed, %d left", succeeded, failed, left)

    def _log_failure(self, line: Line, cause: str) -> None:
        self._new_failures += 1
        if self._new_failures <= _MOST_LOGGED_FAILURES:
            quote = without_controls(" ".join(cause[:_QUOTE_LIMIT].split()))
            log.warning("%s:%d: %s", self._input_path, line.number, quote)
        elif self._new_failures == _MOST_LOGGED_FAILURES + 1:
            log.warning("More lines have failed; only the output file lists them all")


def _message_of(response: Response) -> object:
    match body := msgspec.json.decode(response.body):
        case {"error": {"message": message}}:
            return message
    return body
