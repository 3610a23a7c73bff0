"""Redirects Ray's messages into the frontend's own log."""

import logging
import re
from concurrent.futures import InvalidStateError
from typing import Any
from unittest.mock import patch

log = logging.getLogger(__name__)


def adopt_ray_logs() -> None:
    # Serve takes its logger over, and would write lines of its own format.
    logging.getLogger("ray.serve").disabled = True
    rays = logging.getLogger("ray")
    rays.handlers, rays.propagate = [], True
    logging.getLogger("ray._raylet").addFilter(_is_a_fault)
    patch("ray._private.worker.print_to_stdstream", _log_what_ray_prints).start()


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Drops the error that Ray logs when a result comes just as its wait is cancelled."""
    return not (record.exc_info and isinstance(record.exc_info[1], InvalidStateError))


def _log_what_ray_prints(data: dict[str, Any], **_: object) -> None:
    for text in data["lines"]:
        log.warning("Ray: %s", re.split(r"\. |\n", text)[0])
