"""A stand-in for `torch.cuda`, under which the kernels run in Triton's interpreter.

A capture records operations and kernel launches, and only a replay runs the kernels. Each call
must fit the signature of torch's own function.
"""

import inspect
from contextlib import contextmanager
from functools import partial, wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from llm.backends.cuda import device as cuda
from tests.support.cards.tape import Tape, tensors_in

_LAUNCH_NOTHING = {torch.ops.aten.new_empty, torch.ops.aten._unsafe_view}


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


class Graph(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self.tape, self.nbytes, self.own_pool = card, Tape(), 0, None
        self.launches = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.tape.check(op)
        # A capture changes no memory.
        result = args[0] if op._schema.is_mutable else op(*args, **kwargs or {})
        self.tape.add(op, args, kwargs or {}, result)
        if not (op.is_view or op.overloadpacket in _LAUNCH_NOTHING):
            self.launches += 1
        if not (op.is_view or op._schema.is_mutable):
            self.nbytes += sum(each.nbytes for each in tensors_in(result))
            if self.nbytes > self.card.largest_graph:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    def pool(self):
        return self.own_pool

    def replay(self):
        self.card.calls.append("replay")
        self.tape.replay()

    def __del__(self):
        if self.own_pool:
            self.own_pool.graphs -= 1


class Nvidia:
    def __init__(self, capability=(9, 0), largest_graph=float("inf")):
        self.capability, self.largest_graph = capability, largest_graph
        self.pools, self.calls = [], []
        self.capturing, self.current = None, "default"
        # The interpreter is slow, so a test may skip the launches that warm a shape up.
        self.runs_kernels = True

    def install(self, monkeypatch):
        empty, launch = torch.empty, InterpretedFunction.run

        def empty_anywhere(*shape, device=None, pin_memory=False, **options):
            return empty(*shape, device=None if device == "cuda" else device, **options)

        def pin_memory(tensor):
            assert not self.capturing, "a replay would copy stale memory"
            return tensor.clone()

        def launch_or_record(*args, **kwargs):
            run = partial(launch, *args, **kwargs)
            if self.capturing:
                self.capturing.launches += 1
                self.capturing.tape.steps.append(run)
            elif self.runs_kernels:
                run()

        monkeypatch.setattr(cuda, "cuda", self)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "empty", empty_anywhere)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
        monkeypatch.setattr(InterpretedFunction, "run", launch_or_record)
        return self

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
    def current_stream(self):
        return self

    def Stream(self):
        return "side"

    def Event(self):
        return self

    def record(self):
        self.calls.append("record")

    def synchronize(self):
        assert not self.capturing
        self.calls.append("wait")

    def CUDAGraph(self):
        return Graph(self)

    @as_in_torch
    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @as_in_torch
    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        assert stream != "default"
        assert pool is None or pool.graphs, "the pool ended with its last graph"
        if pool is None:
            self.pools.append(pool := Pool())
        graph.own_pool = pool
        pool.graphs += 1
        before, self.current, self.capturing = self.current, stream, graph
        try:
            with graph:
                yield
        finally:
            self.capturing, pool.nbytes = None, max(pool.nbytes, graph.nbytes)
        self.current = before  # As in torch, a failed capture may not come this far.
