"""Sets up a process that streams tokens."""

import gc
import os
import sys
import threading

from llm.frontend.grammar.trial import TRIAL_STACK_BYTES
from llm.hardware import keep_heaps_small

_OBJECTS_BEFORE_COLLECTING = 10_000


def prepare_process() -> None:
    """Once its libraries are imported."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.stack_size(2 * TRIAL_STACK_BYTES)  # Only the part that is used takes memory.
    keep_heaps_small()
    # A full collection of the libraries' objects would stall every stream.
    gc.freeze()
    # A large step has thousands of objects that die with it. Collecting among them finds nothing.
    gc.set_threshold(_OBJECTS_BEFORE_COLLECTING)
    # The engine needs the GIL back after each C call, even while a template renders.
    sys.setswitchinterval(0.001)
