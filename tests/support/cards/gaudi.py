"""A strict stand-in for the Habana bridge, after the source of its release 1.19.

In lazy mode the card has tensors of its own, finite memory, and graphs that replay recorded
operations. In the other mode it has plain tensors, and a compiler that counts its work.
"""

import sys
import weakref
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from tests.support.cards.tape import Tape, map_tensors, tensors_in

# Each is among the bridge's operators. One that is not would fall back to the CPU.
OPERATORS = set(
    """
    _softmax _to_copy _unsafe_view abs add add_ addmm all amax argmax bitwise_and bitwise_not
    bitwise_or bmm cat clamp clone copy_ cos cumsum div eq exp fill_ floor_divide gather ge gelu
    gt index_copy_ index_select log1p lt masked_fill maximum mean mm mul nan_to_num ne new_full
    new_ones new_zeros pow relu remainder rsqrt scatter scatter_reduce sigmoid silu sin sort sub
    index_put_ log scatter_ scatter_add sum tanh topk where zero_ zeros_like
    """.split()  # noqa: SIM905
)


@torch.library.custom_op("stand_in::sdpa", mutates_args=())
def _sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    if mask is None:
        mask = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    return ((q.float() @ k.float().mT * scale + mask).softmax(-1) @ v.float()).to(q.dtype)


_sdpa.register_fake(lambda q, *_: q.new_empty(q.shape))


# The bridge's schema. Its other forms take the gates' and the ups' matrices apart.
_EXPERTS = "hpu::mixture_of_experts.fused_weights"
torch.library.define(
    _EXPERTS,
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, "
    "Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) "
    "-> Tensor",
)
torch.library.register_fake(_EXPERTS, lambda x, *_: x.new_empty(x.shape))


@torch.library.impl(_EXPERTS, "cpu")
def _experts(x, table, weights, ups, downs, is_permuted, activation, first, last):
    if activation not in ("gelu", "relu", "silu"):
        raise RuntimeError(f'Activation "{activation}" not found')
    if (table.dtype, weights.dtype, table.shape) != (torch.int64, x.dtype, weights.shape):
        raise RuntimeError("synStatus 26 [Generic failure]")
    assert (first, last) == (0, len(ups) - 1)
    # Run eagerly, it scatters the weights: a number out of range fails, and a repeated one is lost.
    shares = x.new_zeros(len(x), len(ups)).scatter(1, table, weights)
    assert table.sort().values.diff().all(), "a token names an expert twice"
    total = torch.zeros(x.shape)
    for up, down, share in zip(ups, downs, shares.T, strict=True):
        gates, values = (x @ (up.T if is_permuted else up)).chunk(2, -1)
        hidden = getattr(torch.nn.functional, activation)(gates) * values
        total += (hidden @ (down.T if is_permuted else down)).float() * share[:, None]
    return total.to(x.dtype)


class FusedSDPA:
    @staticmethod
    def apply(q, k, v, mask, dropout, is_causal, scale, softmax="None", recompute=None, /):
        assert q.ndim == k.ndim == 4
        assert q.dtype == k.dtype == v.dtype
        assert (dropout, softmax.lower() in ("none", "fast", "fp32")) == (0, True)
        assert is_causal == (mask is None), "causality must be in the mask, if there is one"
        assert mask is None or (mask.ndim, mask.dtype) == (4, q.dtype), "the mask is added"
        assert not is_causal or q.shape[2] == k.shape[2]
        return _sdpa(q, k, v, mask, scale)


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, card, inner):
        tensor = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        tensor.card, tensor.inner = card, inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        card = next(each.card for each in tensors_in(args) if isinstance(each, cls))
        return card.run(op, args, kwargs or {})

    def cpu(self):
        self.card.refuse_in_capture("a copy to the host")
        self.card.mark_step()
        return self.inner.clone()


def _unwrapped(tensor):
    return tensor.inner if isinstance(tensor, CardTensor) else tensor


class HPUGraph:
    def __init__(self, card):
        self.card, self.tape = card, Tape()
        self.made = []  # The bytes of each tensor that its capture made.
        card.graphs.add(self)

    def replay(self, asynchronous=False):
        self.card.refuse_in_capture("a replay")
        self.card.mark_step()
        self.tape.replay()

    def reset(self):
        self.tape, self.made = None, []
        self.card.capturing = None  # Destroying any graph ends the capture under way.

    __del__ = reset


class Gaudi:
    def __init__(self, memory, is_lazy, name="GAUDI2"):
        self.memory, self.is_lazy, self.name = memory, is_lazy, name
        self.ran = set()  # The names of operators.
        self.in_use = self.failed_allocations = 0
        self.graphs = weakref.WeakSet()
        self.programs = set()  # What lazy mode would compile: the operations between two marks.
        self.compilations = 0
        self.workspace = 0  # For the largest result so far. It never shrinks.
        self._failure = None
        self._storages = set()
        self._queued = []
        self.capturing = None

    @property
    def graph_bytes(self):
        return sum(sum(graph.made) for graph in self.graphs)

    def install(self, monkeypatch):
        # Another process would not have this card, so its runners stay in this one.
        monkeypatch.setattr("llm.ranks.device.visible_cards", lambda *_: [])
        hpu = SimpleNamespace(
            is_available=lambda: True,
            get_device_name=lambda: self.name,
            synchronize=lambda: self.refuse_in_capture("synchronize"),
            mem_get_info=lambda: (self.memory - self.in_use, self.memory),
            memory_allocated=lambda: self.in_use,
            default_stream=lambda: "default",
        )
        if self.is_lazy:
            hpu.HPUGraph, hpu.graph = lambda: HPUGraph(self), self.capture
        utils = SimpleNamespace(internal=SimpleNamespace(is_lazy=lambda: self.is_lazy))
        core = SimpleNamespace(mark_step=self.mark_step)
        for name, members in {
            "habana_frameworks": {},
            "habana_frameworks.torch": {"hpu": hpu, "core": core, "utils": utils},
            "habana_frameworks.torch.hpex.kernels": {"FusedSDPA": FusedSDPA},
        }.items():
            module = ModuleType(name)
            vars(module).update(members, __spec__=ModuleSpec(name, None))
            monkeypatch.setitem(sys.modules, name, module)
        if not self.is_lazy:
            from torch._dynamo.backends import registry

            registry.lookup_backend("eager")  # Loads the others.
            monkeypatch.setitem(registry._BACKENDS, "hpu_backend", None)
            monkeypatch.setitem(registry._COMPILER_FNS, "hpu_backend", self._compile)
        empty = torch.empty

        def empty_anywhere(*shape, device=None, **options):
            if device != "hpu":
                return empty(*shape, device=device, **options)
            self.refuse_in_capture("a new input")
            garbage = empty(*shape, **options)
            garbage.view(-1).view(torch.uint8).fill_(0xFF)
            return self._adopt(garbage, is_result=False) if self.is_lazy else garbage

        monkeypatch.setattr(torch, "empty", empty_anywhere)
        return self

    def refuse_in_capture(self, what):
        if self.capturing:
            raise RuntimeError(f"{what} is not supported during HPU graph capture")

    def mark_step(self):
        if self._queued:
            self.programs.add(hash(tuple(self._queued)))
            self._queued.clear()
        # Memory is allocated when the operations are launched, so that is where it runs out.
        failure, self._failure = self._failure, None
        if failure:
            raise RuntimeError(failure)

    @contextmanager
    def capture(self, graph, stream=None, dry_run=False):
        self.refuse_in_capture("another capture")
        self.mark_step()
        self.capturing = weakref.proxy(graph)
        try:
            yield
            assert self.capturing, "another graph was destroyed during this capture"
        finally:
            self.mark_step()  # If this raises, the capture lasts until its graph is destroyed.
            self.capturing = None

    def run(self, op, args, kwargs):
        name, graph = op.overloadpacket.__name__, self.capturing
        tensors = tensors_in(args, kwargs)
        is_transfer = any(each.ndim and not isinstance(each, CardTensor) for each in tensors)
        if is_transfer:
            self.refuse_in_capture("a tensor of the host")
            if name != "copy_" or not isinstance(args[0], CardTensor):
                raise RuntimeError(f"{op} expected all tensors to be on the same device")
            if args[0].shape != args[1].shape:
                raise RuntimeError(f"an input of {args[0].shape} became {args[1].shape}")
        if graph:
            graph.tape.check(op)
            if op._schema.is_mutable and args[0]._is_view():
                self.refuse_in_capture("an update of a view")
        fused = {"sdpa"} if self.name == "GAUDI" else {"sdpa", "mixture_of_experts"}
        if not (op.is_view or name in OPERATORS or name in fused):
            raise RuntimeError(f"{op} is not known to run on a Gaudi")
        self.ran.add(name)
        inner_args, kwargs = map_tensors(_unwrapped, (args, kwargs))
        result = op(*inner_args, **kwargs)
        if not is_transfer:
            self._queued.append((op, *(each.shape for each in tensors_in(args, result))))
        wrapped = args[0]
        if not op._schema.is_mutable:
            wrapped = map_tensors(self._adopt, result)
        if graph:
            graph.tape.add(op, inner_args, kwargs, result)
        return wrapped

    def _adopt(self, inner, is_result=True):
        if inner.dtype == torch.float64:
            raise RuntimeError("a Gaudi has no float64")
        storage = inner.untyped_storage()
        key, size = storage.data_ptr(), storage.nbytes()
        if key not in self._storages:
            growth = max(0, size - self.workspace) if is_result else 0
            if self.in_use + size + growth > self.memory:
                self.failed_allocations += 1
                self._failure = f"PT_DEVMEM Allocation failed for size::{size}"
                if not is_result:
                    self.mark_step()
                return CardTensor(self, inner)
            self.workspace += growth
            self.in_use += size + growth
            self._storages.add(key)
            weakref.finalize(storage, self._free, key, size)
            if self.capturing:
                self.capturing.made.append(size)
        return CardTensor(self, inner)

    def _free(self, key, size):
        self.in_use -= size
        self._storages.discard(key)

    def _compile(self, graph, inputs):
        self.compilations += 1
        return graph
