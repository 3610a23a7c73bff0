"""A stand-in for `torch.cuda` that works late, and out of step with the host.

Operations, Triton's kernels, copies and replays wait in their stream's queue until something waits
for them. Until then their results are garbage, and a pinned buffer is read or written only when its
copy runs. So a missing wait or a reused buffer gives a wrong answer. The kernels run in Triton's
interpreter. Each call must fit the signature of torch's own function.
"""

import inspect
import random
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial, wraps
from itertools import cycle

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction

from llm.backends.cuda import device as cuda
from tests.support.cards.nvidia_tensors import (
    Allocation,
    CardTensor,
    install_tensors,
    spoil,
    unwrapped,
)
from tests.support.cards.streams import Event, Stream

# torch hands out these in turn, so the 33rd is the first again.
SIDE_STREAMS = 32


def as_in_torch(method):
    signature = inspect.signature(getattr(torch.cuda, method.__name__))

    @wraps(method)
    def checked(self, *args, **kwargs):
        signature.bind(*args, **kwargs)
        return method(self, *args, **kwargs)

    return checked


class Pool:
    def __init__(self):
        self.nbytes = self.graphs = 0
        self.held = []  # Weak references to what the captures allocated, in order.


class Graph:
    def __init__(self, card):
        self.card, self.steps, self.own_pool, self.stream = card, [], None, None
        self.nbytes = self.launches = self.allocations_so_far = 0
        self.is_invalidated = False
        self.borrowed = []  # Weak references to the memory outside its pool that it uses.

    def add(self, work, used):
        self.steps.append(work)
        self.launches += 1
        self.borrowed += [weakref.ref(each) for each in used if each.pool is not self.own_pool]

    def pool(self):
        return self.own_pool

    def replay(self):
        self.card.refuse_in_capture("a replay")
        self.card.calls.append("replay")
        if not all(each() for each in self.borrowed):
            raise RuntimeError("CUDA error: an illegal memory access: a graph's memory was freed")
        # The results of later captures may lie where this one has its temporaries.
        later = [each() for each in self.own_pool.held[self.allocations_so_far :]]
        spoiling = [partial(spoil, each.memory) for each in later if each]
        self.card.submit("replay", partial(_run_all, spoiling + self.steps))

    def __del__(self):
        if self.own_pool:
            self.own_pool.graphs -= 1
            if capturing := self.card._thread.capturing:
                capturing.is_invalidated = True
            self.card.workspaces.pop(self.stream, None)  # As torch does, whoever else uses it.


def _run_all(steps):
    for step in steps:
        step()


class _ThreadState(threading.local):
    stream = capturing = None


class Nvidia:
    """`eagerness` is the chance that the card catches up some way whenever it is given work.

    At 0 it is always as late as it may be. At 1 it is never behind, which shows a download into a
    buffer that the host has yet to read.
    """

    def __init__(self, capability=(9, 0), largest_graph=float("inf"), eagerness=0.0, seed=0):
        self.capability, self.largest_graph = capability, largest_graph
        self.pools, self.calls, self.workspaces = [], [], {}
        self.counts = Counter()  # Of each launch, replay, upload, download and wait.
        self.lock = threading.RLock()
        # The interpreter is slow, so a test may skip the launches that warm a shape up.
        self.runs_kernels = True
        self._eagerness, self._random = eagerness, random.Random(seed)
        self._streams = [Stream(self) for _ in range(1 + SIDE_STREAMS)]
        self._side_streams = cycle(self._streams[1:])
        self._thread = _ThreadState()

    def install(self, monkeypatch):
        launch = inspect.unwrap(InterpretedFunction.run)

        @wraps(launch)
        def launch_late(*args, **kwargs):
            tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
            if not all(isinstance(each, CardTensor) for each in tensors):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            # The interpreter would take NumPy's integers, but a real launch does not.
            assert not any(isinstance(each, np.integer) for each in (*args, *kwargs.values()))
            kwargs = {name: unwrapped(value) for name, value in kwargs.items()}
            if self.runs_kernels or self._thread.capturing:
                run = partial(launch, *map(unwrapped, args), **kwargs)
                self.submit("launch", run, [each.allocation for each in tensors])

        install_tensors(self, monkeypatch)
        monkeypatch.setattr(cuda, "cuda", self)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        clear = self.workspaces.clear
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear, raising=False)
        monkeypatch.setattr(InterpretedFunction, "run", launch_late)
        return self

    # For tests.

    def holding(self, values):
        """A tensor of the card in the memory of `values`, through which a test can change it."""
        return CardTensor(self, values, Allocation(values, pool=None))

    @contextmanager
    def capture(self, pool=None):
        with self.graph(graph := Graph(self), pool, self.Stream(), "thread_local"):
            yield graph

    # For the stand-in's tensors and streams.

    def allocate(self, like):
        memory = spoil(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype))
        return CardTensor(self, memory, self._allocation(memory))

    def _allocation(self, memory):
        if not (graph := self._thread.capturing):
            return Allocation(memory, pool=None)
        graph.nbytes += memory.nbytes
        if graph.nbytes > self.largest_graph:
            raise torch.OutOfMemoryError("CUDA out of memory")
        allocation = Allocation(memory, graph.own_pool)
        graph.own_pool.held.append(weakref.ref(allocation))
        return allocation

    def cublas_workspace(self):
        if (stream := self.current_stream()) not in self.workspaces:
            self.workspaces[stream] = self._allocation(torch.empty(0))
        return self.workspaces[stream]

    def submit(self, kind, work, used=()):
        if graph := self._thread.capturing:
            graph.add(work, used)
        else:
            self.counts[kind] += 1
            self.current_stream().enqueue(work)

    def maybe_catch_up(self):
        if self._random.random() < self._eagerness:
            stream = self._random.choice([each for each in self._streams if each.queue])
            stream.run_until(self._random.randint(stream.done + 1, stream.issued))

    def note_wait(self):
        self.refuse_in_capture("a wait for the card")
        self.calls.append("wait")
        self.counts["wait"] += 1

    def refuse_in_capture(self, what):
        if self._thread.capturing:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")

    # torch.cuda's own.

    @as_in_torch
    def is_available(self):
        return True

    @as_in_torch
    def get_device_name(self):
        return "H100"

    @as_in_torch
    def get_device_capability(self):
        return self.capability

    @as_in_torch
    def mem_get_info(self):
        return 1 << 30, 1 << 30

    @as_in_torch
    def empty_cache(self):
        self.pools = [pool for pool in self.pools if pool.graphs]

    @as_in_torch
    def memory_reserved(self):
        return sum(pool.nbytes for pool in self.pools)

    @as_in_torch
    def default_stream(self):
        return self._streams[0]

    @as_in_torch
    def current_stream(self):
        return self._thread.stream or self._streams[0]

    @as_in_torch
    def synchronize(self):
        """The side streams go first, which is wrong for any that should have waited."""
        self.note_wait()
        for stream in reversed(self._streams):
            stream.run_until(stream.issued)

    def Stream(self):
        return next(self._side_streams)

    def Event(self):
        return Event(self)

    def CUDAGraph(self):
        return Graph(self)

    @as_in_torch
    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self._thread.stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    @as_in_torch
    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        assert stream is not self.default_stream()
        assert pool is None or pool.graphs, "the pool ended with its last graph"
        self.synchronize()
        if pool is None:
            self.pools.append(pool := Pool())
        graph.own_pool, graph.stream = pool, stream
        pool.graphs += 1
        thread = self._thread
        before, thread.stream, thread.capturing = thread.stream, stream, graph
        try:
            yield
        finally:
            thread.capturing, pool.nbytes = None, max(pool.nbytes, graph.nbytes)
            graph.allocations_so_far = len(pool.held)
        if graph.is_invalidated:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        thread.stream = before  # As in torch, a failed capture may not come this far.
