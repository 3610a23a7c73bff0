"""Sets up a process that streams tokens."""

import gc
import os
import sys
import threading

from llm.frontend.grammar.trial import TRIAL_STACK_BYTES
from llm.hardware import collect_garbage_less_often, keep_heaps_small


def prepare_process() -> None:
    """Once its libraries are imported."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.stack_size(2 * TRIAL_STACK_BYTES)  # Only the part that is used takes memory.
    keep_heaps_small()
    # A full collection of the libraries' objects would stall every stream.
    gc.freeze()
    collect_garbage_less_often()
    # The engine needs the GIL back after each C call, even while a template renders.
    sys.setswitchinterval(0.001)
