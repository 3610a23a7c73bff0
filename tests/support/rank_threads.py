"""Runs a model's ranks as threads of the test's process, since a process takes seconds to start."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
from torch.distributed import HashStore, ProcessGroupGloo

from llm import loading, runner_loading
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.select import select_backend
from llm.rank import REGION_BYTES, Rank, exchange_bytes
from tests.support import logits


def shared_ranks(count):
    exchange = mmap.mmap(-1, exchange_bytes(count))
    return [Rank(index, count, exchange) for index in range(count)]


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as threads:
        return [each.result() for each in [threads.submit(function) for function in functions]]


def _join_gloo(store, rank):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    rank.group = ProcessGroupGloo(store, rank.index, rank.count, options)


class RankThreads:
    """A back end that runs each batch on every rank, and is otherwise the first rank's."""

    def __init__(self, ranks, backends, handles):
        self.ranks, self.backends, self._handles = ranks, backends, handles
        self._threads = ThreadPoolExecutor(len(ranks))

    def __getattr__(self, name):
        return getattr(self.backends[0], name)

    def allocate(self, slots, pages):
        """Only the first rank hears that a step is abandoned."""
        self.tables = [slots, *(copy(slots) for _ in self.ranks[1:])]
        for table in self.tables[1:]:
            for name in ("adapters", "abandoned", "kernel_calls"):
                setattr(table, name, np.zeros_like(getattr(slots, name)))
        for backend, table in zip(self.backends, self.tables, strict=True):
            backend.allocate(table, pages)

    def prepare_sampling(self, *given):
        """Only the first rank samples, so it has no size to agree on."""
        with mock.patch.object(self.backends[0], "_largest_of_ranks", float, create=True):
            return self.backends[0].prepare_sampling(*given)

    def run_eager(self, batch):
        return self._run([backend.run_eager for backend in self.backends], batch)

    def capture(self, bucket):
        graphs = [backend.capture(bucket) for backend in self.backends]
        replay = partial(self._run, [graph.replay for graph in graphs])
        return SimpleNamespace(nbytes=graphs[0].nbytes, replay=replay)

    def _run(self, functions, batch):
        for table, handles in zip(self.tables[1:], self._handles[1:], strict=True):
            own = dict(zip(self._handles[0], handles, strict=True))
            table.adapters[:] = [own.get(handle, 0) for handle in self.tables[0].adapters]

        def run(rank, function):
            try:
                return function(batch)
            except BaseException:
                # Threads cannot be killed, so this one claims to have come to every meeting.
                rank.exchange[rank.index * REGION_BYTES + 7] = 0xFF
                raise

        self.logits = list(self._threads.map(run, self.ranks, functions))
        return self.logits[0]


@contextmanager
def rank_threads(count):
    """Models that are loaded inside it have this many ranks."""
    plain = loading.RunnerLoader

    def select_for(rank):
        return mock.patch.object(
            runner_loading, "select_backend", lambda *given, **_: select_backend(*given[:3], rank)
        )

    class Loader(plain):
        def __init__(self, *given):
            self.ranks, self.others = shared_ranks(count), []
            with select_for(self.ranks[0]):
                super().__init__(*given)
            for rank in self.ranks[1:]:
                with select_for(rank):
                    self.others.append(plain(*given))

        def _load_weights(self):
            with mock.patch("llm.backends.cpu.backend.shared_pool", ThreadPool):
                loaded = [plain._load_weights(each) for each in (self, *self.others)]
            backends = [each.builder.backend for each in (self, *self.others)]
            for backend in backends[1:] if self.vision.plan else ():
                backend.add_tower(self.vision.plan.vision.tower)
            if not backends[0].is_batch_invariant:
                store = HashStore()
                together(*(partial(_join_gloo, store, rank) for rank in self.ranks))
            adapters = [each.adapters.values() for each in (self, *self.others)]
            handles = [[adapter.weights.handle for adapter in own] for own in adapters]
            threads = RankThreads(self.ranks, backends, handles)
            threads.loaders = self.others  # They hold their adapters' weights.
            self.builder.backend = threads
            return loaded[0]

    with (
        mock.patch.object(loading, "RunnerLoader", Loader),
        mock.patch.object(logits, "RunnerLoader", Loader),
    ):
        yield
