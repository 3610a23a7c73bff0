"""An Intel Gaudi, through the Habana bridge (habana-torch-plugin)."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from llm.backends.device import Device, Function, Recording
from llm.errors import AbsentDeviceError, LoadError, first_line

# A layer is compiled once for each bucket and kind of layer. Past its limit, dynamo gives up.
_MOST_COMPILATIONS = 1 << 16


class GaudiCard(Device):
    kind = "hpu"
    cache_share = 0.8

    def __init__(self) -> None:
        if not find_spec("habana_frameworks"):
            raise AbsentDeviceError(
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
            raise AbsentDeviceError(
                "the device hpu was not found: install Intel's Gaudi driver, and give a "
                "container --runtime=habana -e HABANA_VISIBLE_DEVICES=all"
            )
        self._is_lazy = bridge.utils.internal.is_lazy()
        self.graphs = "separate" if self._is_lazy else "compiled"
        mode = "lazy mode with HPU graphs" if self._is_lazy else "torch.compile"
        self.name = f"hpu, {self._hpu.get_device_name()}, {mode}"

    def free_memory(self) -> int:
        self.wait()
        return int(self._hpu.mem_get_info()[0])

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
        self.wait()
        before = self._hpu.memory_allocated()
        graph = self._hpu.HPUGraph()
        with self._hpu.graph(graph, stream=self._hpu.default_stream()):
            run()
        self.wait()
        return Recording(graph.replay, max(0, self._hpu.memory_allocated() - before))

    def compile(self, function: Function) -> Function:
        limits: Any = import_module("torch._dynamo").config
        compiled = torch.compile(function, backend="hpu_backend", fullgraph=True, dynamic=False)
        # As a decorator, since this configuration belongs to the thread that sets it.
        raised = limits.patch(
            recompile_limit=_MOST_COMPILATIONS, accumulated_recompile_limit=_MOST_COMPILATIONS
        )
        return cast(Function, raised(compiled))
