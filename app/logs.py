"""Log lines, as text or as JSON."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.web import RequestPayloadError

_CLIENTS_FAULTS = (HttpProcessingError, RequestPayloadError)
_PLAIN_VALUE = re.compile(r"[\w.,:/@+{}\[\]-]+", re.ASCII)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        pairs = (f"{name}={_quoted(value)}" for name, value in fields)
        return " ".join([super().formatMessage(record), *pairs])


def _quoted(value: object) -> str:
    """Keeps a value from passing for another field or line, or for a terminal's command."""
    return str(value) if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)


def _without_the_request(record: logging.LogRecord) -> bool:
    """Stops aiohttp from quoting a malformed request, which may hold a key."""
    if record.exc_info and isinstance(error := record.exc_info[1], _CLIENTS_FAULTS):
        record.msg, record.args = "A request is not valid HTTP: %s", (type(error).__name__,)
        record.exc_info, record.levelname = None, "INFO"
    return True


def set_up_logs(log_format: str) -> None:
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_Json())
        os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        logging.captureWarnings(True)
    else:
        handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("aiohttp.server").addFilter(_without_the_request)
    for package in ("app", "pool", "llm"):
        logging.getLogger(package).setLevel(logging.INFO)


def report_fatal_error(error: Exception) -> None:
    if any(isinstance(handler.formatter, _Json) for handler in logging.root.handlers):
        logging.critical("%s", error)
    else:
        print(f"hotslot: {error}", file=sys.stderr)
