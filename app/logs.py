"""Log lines, as text or as JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.web import RequestPayloadError

from app.log_stream import drain_log
from llm.progress import turn_bars_off

_LEVELS = {
    logging.DEBUG: ("trace", "debug", "4", "5"),
    logging.INFO: ("info", "3"),
    logging.WARNING: ("warn", "warning", "2"),
    logging.ERROR: ("error", "1"),
    logging.CRITICAL: ("critical", "0"),
}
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
        return logging.getLogger("app").isEnabledFor(logging.INFO)
    return True


def set_up_logs(log_format: str, log_level: str = "info") -> None:
    [level] = (level for level, names in _LEVELS.items() if log_level in names)
    if log_format == "json" or level > logging.INFO or not sys.stderr.isatty():
        turn_bars_off()
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_Json())
        logging.captureWarnings(True)
    else:
        handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    # Below warnings, libraries log URLs and headers.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("aiohttp.server").addFilter(_without_the_request)
    for package in ("app", "pool", "llm"):
        logging.getLogger(package).setLevel(level)


def report_fatal_error(error: Exception) -> None:
    drain_log()  # A full backlog would drop this line.
    if any(isinstance(handler.formatter, _Json) for handler in logging.root.handlers):
        logging.critical("%s", error)
    else:
        print(f"hotslot: {error}", file=sys.stderr)
