"""Sets up a process that streams tokens."""

import gc
import os
import sys


def prepare_process() -> None:
    """Once its libraries are imported."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # A full collection of the libraries' objects would stall every stream.
    gc.freeze()
    # The engine needs the GIL back after each C call, even while a template renders.
    sys.setswitchinterval(0.001)
