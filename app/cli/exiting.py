"""Ends the process."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from app.log_stream import drain_log


def exit_now(status: int) -> NoReturn:
    """Exits once the output is out.

    Python's own exit would wait for a model that is still loading, or for an engine that has hung.
    """
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    drain_log()
    os._exit(status)
