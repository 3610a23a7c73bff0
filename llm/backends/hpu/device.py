"""An Intel Gaudi, through the Habana bridge (habana-torch-plugin)."""

import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.backends.device import Device, Function, Recording
from llm.device_lock import DEVICE_LOCKS
from llm.errors import AbsentDeviceError, LoadError, first_line
from llm.hardware import has_card

# A layer is compiled once for each bucket and kind of layer. Past its limit, dynamo gives up.
_MOST_COMPILATIONS = 1 << 16
# Destroying an HPU graph silently ends whichever capture is under way, and any thread may drop or
# collect a retired model. So only this table holds graphs, and it lets go between captures.
_GRAPHS: dict[object, Any] = {}
_UNUSED_KEYS: list[object] = []


class GaudiCard(Device):
    kind = "hpu"
    cache_share = 0.8

    def __init__(self) -> None:
        # Where the machine has a card, `--device auto` says why it passes it over.
        unreachable = LoadError if has_card(self.kind) else AbsentDeviceError
        if not find_spec("habana_frameworks"):
            raise unreachable(
                "the device hpu needs habana-torch-plugin: install hotslot's gaudi extra in "
                "Intel's image, or use the Dockerfile's gaudi target"
            )
        try:
            bridge: Any = import_module("habana_frameworks.torch")
            self._fused_sdpa = import_module("habana_frameworks.torch.hpex.kernels").FusedSDPA
        except Exception as error:
            raise LoadError(
                f"the device hpu needs a habana-torch-plugin made for torch {torch.__version__}, "
                f"and this one does not load: {first_line(error)}"
            ) from error
        self._hpu, self._core = bridge.hpu, bridge.core
        if not self._hpu.is_available():
            raise unreachable(
                "the device hpu was not found: install Intel's Gaudi driver, and give a "
                "container --runtime=habana -e HABANA_VISIBLE_DEVICES=all"
            )
        self._is_lazy = bridge.utils.internal.is_lazy()
        self.graphs = "separate" if self._is_lazy else "compiled"
        mode = "lazy mode with HPU graphs" if self._is_lazy else "torch.compile"
        self.name = f"hpu, {self._hpu.get_device_name()}, {mode}"
        self.has_fused_experts = self._hpu.get_device_name() != "GAUDI"  # The first generation.

    def free_memory(self) -> int:
        self.release_unused_memory()
        self.wait()
        return int(self._hpu.mem_get_info()[0])

    def total_memory(self) -> int:
        with DEVICE_LOCKS[self.kind]:
            return int(self._hpu.mem_get_info()[1])

    def release_unused_memory(self) -> None:
        """Never call it during a capture."""
        if _UNUSED_KEYS:
            with DEVICE_LOCKS[self.kind]:
                self.wait()
                while _UNUSED_KEYS:
                    del _GRAPHS[_UNUSED_KEYS.pop()]

    def stage(self, target: Tensor, values: NDArray[Any]) -> Tensor:
        self.release_unused_memory()  # Every step stages its inputs, and no capture does.
        return super().stage(target, values)

    def launch(self) -> None:
        if self._is_lazy:
            self._core.mark_step()

    def wait(self) -> None:
        self.launch()
        self._hpu.synchronize()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        # The "fast" softmax is too coarse for some models, such as Qwen2.
        dropout, softmax, recompute = 0.0, "fp32", True
        attended: Tensor = self._fused_sdpa.apply(
            q, k, v, mask, dropout, mask is None, scale, softmax, recompute
        )
        return attended

    def record(self, run: Callable[[], None]) -> Recording:
        """One `HPUGraph` a shape: `wrap_in_hpu_graph` could not evict."""
        self.release_unused_memory()
        self.wait()
        before = self._hpu.memory_allocated()
        _GRAPHS[key := object()] = self._hpu.HPUGraph()

        def replay() -> None:
            _GRAPHS[key].replay()

        weakref.finalize(replay, _UNUSED_KEYS.append, key)
        try:
            with self._hpu.graph(_GRAPHS[key], stream=self._hpu.default_stream()):
                run()
        except BaseException:
            _GRAPHS[key].reset()  # A capture whose end fails would otherwise go on.
            raise
        self.wait()
        return Recording(replay, max(0, self._hpu.memory_allocated() - before))

    def compile(self, function: Function) -> Function:
        limits: Any = import_module("torch._dynamo").config
        compiled = torch.compile(function, backend="hpu_backend", fullgraph=True, dynamic=False)
        # As a decorator, since this configuration belongs to the thread that sets it.
        raised = limits.patch(
            recompile_limit=_MOST_COMPILATIONS, accumulated_recompile_limit=_MOST_COMPILATIONS
        )
        return cast(Function, raised(compiled))


def fused_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    *,
    ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    activation: str,
) -> Tensor:
    """Runs only the experts that each token has chosen. Their matrices are [outputs, inputs].

    Intel's compiler fails on other types than these, and names no cause.
    """
    total: Tensor = torch.ops.hpu.mixture_of_experts(
        hidden_states=x,
        expert_routing_table=chosen.long(),
        router_weights=weights.to(x.dtype),
        w12=ups,
        w3=downs,
        permuted_weights=True,
        activation=activation,
        experts_min=0,
        experts_max=len(ups) - 1,
    )
    return total
