"""The tensors of the stand-in for an NVIDIA card. An operation on them is queued, not run."""

from functools import partial

import torch
from torch.utils._device import _device_constructors

from tests.support.cards.tape import map_tensors, run_into, tensors_in, waits_for_the_host

aten = torch.ops.aten
_ALLOCATE_ONLY = {aten.new_empty, aten.empty_like, aten.new_empty_strided}
_CUBLAS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_}

_FACTORIES = {x: getattr(torch, x) for x in ("empty", "zeros", "ones", "full", "arange", "tensor")}
_to = torch.Tensor.to
_layouts = {}


def spoil(tensor):
    """Fills its memory with garbage, which reads as NaN in floats and as -1 in integers."""
    tensor.untyped_storage().fill_(0xFF)
    return tensor


class Allocation:
    """Lives for as long as the program holds the memory. Queued work does not keep it."""

    def __init__(self, memory, pool):
        self.memory, self.pool = memory, pool


class CardTensor(torch.Tensor):
    """`inner` is the card's memory as it is now, which may be far behind the host's program."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = torch.device("cuda", 0), True, False

    @staticmethod
    def __new__(cls, card, inner, allocation):
        tensor = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        tensor.card, tensor.inner, tensor.allocation = card, inner, allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        card = next(each.card for each in tensors_in(args, kwargs) if isinstance(each, cls))
        return _issue(card, op, args, kwargs or {})

    def __repr__(self):
        return f"CardTensor({self.inner})"

    def cpu(self):
        return torch.empty(self.shape, dtype=self.dtype).copy_(self)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()


def unwrapped(tensor):
    return tensor.inner if isinstance(tensor, CardTensor) else tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_page_locked")


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _issue(card, op, args, kwargs):
    packet, tensors = op.overloadpacket, tensors_in(args, kwargs)
    on_host = [each for each in tensors if not isinstance(each, CardTensor)]
    if op.is_view or packet is aten._unsafe_view:
        views = op(*map_tensors(unwrapped, args), **kwargs)
        return _map_results(lambda view: CardTensor(card, view, args[0].allocation), views)
    if packet is aten.copy_ and on_host and (on_host[0] is args[0] or on_host[0].ndim):
        return _transfer(card, *args, **kwargs)
    if any(each.ndim for each in on_host):
        if packet not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
        card.current_stream().synchronize()
    inner_args, inner_kwargs = map_tensors(_as_launched, (args, kwargs))
    run = partial(op, *inner_args, **inner_kwargs)
    if _needs_values(op, args):
        card.current_stream().synchronize()
        return _map_results(card.holding, run())
    used = [each.allocation for each in tensors if isinstance(each, CardTensor)]
    if packet in _CUBLAS:
        used.append(card.cublas_workspace())
    if op._schema.is_mutable:
        card.submit("launch", run, used)
        outputs = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
        return tuple(outputs) if len(outputs) > 1 else [*outputs, args[0]][0]
    results = _map_results(card.allocate, _result_layouts(op, inner_args, inner_kwargs))
    if packet not in _ALLOCATE_ONLY:
        card.submit(
            "launch", partial(run_into, run, map_tensors(unwrapped, tensors_in(results))), used
        )
    return results


def _as_launched(tensor):
    """A launch takes the host's numbers with it."""
    return tensor.inner if isinstance(tensor, CardTensor) else tensor.clone()


def _map_results(function, results):
    mapped = map_tensors(function, results)
    return tuple(mapped) if isinstance(results, tuple) else mapped


def _needs_values(op, args):
    if op.overloadpacket is aten.index:
        return any(each.dtype == torch.bool for each in tensors_in(args[1]))
    return waits_for_the_host(op)


def _result_layouts(op, args, kwargs):
    """The results as tensors without values. torch is slow to work them out, so they are kept."""
    key = op, repr(map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
    if key not in _layouts:
        args, kwargs = map_tensors(_without_values, (args, kwargs))
        _layouts[key] = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return _layouts[key]


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _transfer(card, target, source, non_blocking=False):
    """Only pinned memory is read or written after the call has returned."""
    is_upload = isinstance(target, CardTensor)
    on_card, on_host = (target, source) if is_upload else (source, target)
    is_late = non_blocking and is_pinned(on_host)
    if not is_late:
        card.refuse_in_capture("a copy that the host waits for")
    # The alias keeps the memory, as torch's pool of pinned buffers does until the copy has ended.
    copy = partial(unwrapped(target).detach().copy_, unwrapped(source).detach())
    card.submit("upload" if is_upload else "download", copy, [on_card.allocation])
    if not is_late:
        card.current_stream().synchronize()
    return target


def _is_card(device):
    return device is not None and torch.device(device).type == "cuda"


def install_tensors(card, monkeypatch):
    """Makes torch's own ways to the card and to pinned memory lead to the stand-in."""

    def anywhere(name, make):
        def made(*args, device=None, pin_memory=False, **options):
            if not _is_card(device):
                values = make(*args, **options, **{"device": device} if device else {})
                if pin_memory and name == "empty":
                    spoil(values)
                return _pinned(values) if pin_memory else values
            values = make(*args, **options)
            tensor = card.allocate(values)
            if name == "tensor":
                tensor.copy_(values)
            elif name != "empty":
                card.submit("launch", partial(tensor.inner.copy_, values))
            return tensor

        return made

    def to(tensor, *args, **kwargs):
        is_like = args and isinstance(args[0], CardTensor)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *args, **{name: value for name, value in kwargs.items() if name != "copy"}
        )
        was_on_card = isinstance(tensor, CardTensor)
        goes_to_card = is_like or _is_card(device)
        if device is None or not (was_on_card or goes_to_card):
            return _to(tensor, *args, **kwargs)
        tensor = _to(tensor, dtype or tensor.dtype)
        if was_on_card and goes_to_card:
            return tensor
        if goes_to_card:
            return card.allocate(tensor.contiguous()).copy_(tensor, non_blocking=non_blocking)
        target = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=non_blocking)
        return target.copy_(tensor, non_blocking=non_blocking)

    def pin_memory(tensor):
        card.refuse_in_capture("pinning, whose result a replay would find stale,")
        return tensor if is_pinned(tensor) else _pinned(tensor.clone())

    _device_constructors()  # torch lists its factories once, and must list the real ones.
    for name, make in _FACTORIES.items():
        monkeypatch.setattr(torch, name, anywhere(name, make))
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
