"""What the model runner asks of a back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from llm.cache.layout import CacheLayout
from llm.device_lock import DeviceLock
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphSupport
from llm.step import AdapterWeights, Floats, SamplePlan, SlotTable, StepResult

Logits = TypeVar("Logits")
Logits_co = TypeVar("Logits_co", covariant=True)


class Graph(Protocol[Logits_co]):
    """Its memory is freed when it is dropped."""

    @property
    def nbytes(self) -> int: ...

    def replay(self, batch: ForwardBatch) -> Logits_co: ...


class Backend(Protocol[Logits]):
    """Holds the weights and the cache, and runs batches through the model.

    A batch returns the logits of its whole step so far. They last until the next step.
    """

    description: str
    lock: DeviceLock  # Whoever runs anything on the device holds it.
    graphs: GraphSupport
    cache_layout: CacheLayout
    runs_ahead: bool  # A batch may start before the last samples are read; see PENDING.
    stops_early: bool  # A step ends as soon as all its slots are abandoned.
    is_batch_invariant: bool  # No bit of a token's logits depends on what shares its step.
    swaps_adapters: bool  # `load_adapters` may be called again, even while steps run.
    attention_break_even: float  # This many tokens of context double the cost of a token.
    short_limit: int | None  # With LongRoPE, the longest sequence that has the short factors.

    def load_adapters(self, adapters: Sequence[Iterable[Any]]) -> list[AdapterWeights]:
        """Takes each adapter's `Update`s. If at all, it is first called before any capture."""

    def allocate(self, slots: SlotTable, pages: int) -> None:
        """Makes the cache, once the memory that the weights leave is known."""

    def run_eager(self, batch: ForwardBatch) -> Logits: ...

    def capture(self, bucket: Bucket) -> Graph[Logits]: ...

    def wait(self) -> None:
        """Waits until all batches have ended. Raises if the device is lost."""

    def prepare_sampling(self, graph_budget: float) -> int:
        """Compiles and captures what sampling needs, last of all. Returns its graphs' bytes.

        It takes `lock` for one size at a time, so that other models' steps run in between.
        """

    def view(self, logits: Logits, index: int) -> Floats:
        """One row of the logits, on the host."""

    def sample(self, logits: Logits, plan: SamplePlan) -> Callable[[], StepResult]:
        """Starts on the plan. Calling the result waits for it and its step, and for nothing later.

        A slot's penalties and bias apply first, and then its mask, temperature, top-k, top-p and
        min-p. Tokens tied at a cut-off are all kept. The slot's draw then picks along the kept
        tokens in the order of their ids.
        """
