"""Redirects Ray's messages into the frontend's own log."""

import logging
import re
from concurrent.futures import InvalidStateError

from pool.cluster.ray_internals import CALLBACK_LOGGER, redirect_errors

log = logging.getLogger(__name__)


def adopt_ray_logs() -> None:
    # Serve takes its logger over, and would write lines of its own format.
    logging.getLogger("ray.serve").disabled = True
    rays = logging.getLogger("ray")
    rays.handlers, rays.propagate = [], True
    logging.getLogger(CALLBACK_LOGGER).addFilter(_is_a_fault)
    redirect_errors(_log_first_sentence)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Drops the error that Ray logs when a result comes just as its wait is cancelled."""
    return not (record.exc_info and isinstance(record.exc_info[1], InvalidStateError))


def _log_first_sentence(text: str) -> None:
    log.warning("Ray: %s", re.split(r"\. |\n", text)[0])
