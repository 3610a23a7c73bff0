"""Functions for tests to call in a rank's process. Importing this is quick."""

import ctypes
import logging
import time
from pathlib import Path

from llm.errors import LoadError
from llm.ranks import serve

_weight_reads = []


def write_own_number(memory):
    index, _ = serve.own_rank()
    memory[index] = index + 1


def count_kept():
    return len(serve._kept)


def count_weight_reads():
    return len(_weight_reads)


def say(text):
    logging.getLogger("llm.test").warning("%s from rank %d", text, serve.own_rank()[0])


def refuse(ranks, others_wait=False):
    if (index := serve.own_rank()[0]) in ranks:
        raise LoadError(f"rank {index} refuses")
    time.sleep(9999 * others_wait)


def work_until_given_up(path):
    while serve.is_awaited():
        time.sleep(0.01)
    Path(path).touch()


def hang_with_the_gil(path):
    Path(path).touch()
    ctypes.PyDLL(None).sleep(9999)


def serve_with_a_gaudi(memory):
    """Takes the place of a rank's main program."""
    import pytest

    from llm.backends.tensors.backend import read_weights
    from tests.support.cards.gaudi import Gaudi

    def counted(*arguments):
        _weight_reads.append(None)
        read_weights(*arguments)

    card = Gaudi(memory, is_lazy=True).install(patch := pytest.MonkeyPatch())
    # The stand-in would take seconds for each load.
    patch.setattr("llm.runner.graphs.dispatcher.GraphDispatcher._run_shapes", lambda *_: None)
    patch.setattr("llm.backends.tensors.sampler.Sampler._warm_up", lambda *_: None)
    patch.setattr("llm.backends.tensors.backend.read_weights", counted)
    card.workspace = memory  # It never grows, so sizes can be compared exactly.
    serve.main()
