"""What the engine and the dispatcher ask of a back end."""

from collections.abc import Iterable
from typing import Literal, Protocol, TypeVar

from llm.device_lock import DeviceLock
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import Floats, SampleRequest, SlotTable

# Sampled in place of a token from logits that are not finite.
NO_TOKEN = -1

# Graphs each own their memory, or share one pool, or are compiled code that owns none.
GraphKind = Literal["none", "separate", "shared", "compiled"]
# What a back end computes: only the true tokens, padded tokens, or padded context as well.
Padding = Literal["none", "tokens", "all"]

Logits = TypeVar("Logits")
Logits_co = TypeVar("Logits_co", covariant=True)


class Graph(Protocol[Logits_co]):
    """Its memory is freed when it is dropped."""

    @property
    def nbytes(self) -> int: ...

    def replay(self, part: ForwardBatch) -> Logits_co: ...


class Backend(Protocol[Logits]):
    """Holds the weights. A pass returns the logits of its whole step so far; they last one step."""

    description: str
    turn: DeviceLock  # Whoever runs anything on the device holds it.
    graphs: GraphKind
    padding: Padding
    compiles_shapes: bool  # A shape's first run is slow, so none should be left to a request.
    runs_ahead: bool  # A pass may start before `sample` is read, with PENDING for its tokens.
    is_batch_invariant: bool  # No bit of a row's logits depends on what shares its step.
    block_bytes: int
    attention_break_even: float  # Tokens of context that double the cost of a token.

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        """Makes the KV cache, once the memory that the weights leave is known."""

    def run_eager(self, part: ForwardBatch) -> Logits: ...

    def capture(self, bucket: Bucket) -> Graph[Logits]: ...

    def wait(self) -> None:
        """Until all passes have ended. Raises if the device is lost."""

    def fetch(self, logits: Logits, indices: list[int]) -> None:
        """Brings rows that are about to be viewed to the host, all at once."""

    def view(self, logits: Logits, index: int) -> Floats:
        """One row of the logits. What is written to it counts in `sample`."""

    def sample(self, logits: Logits, picks: list[SampleRequest]) -> Iterable[int]:
        """Applies each row's mask, temperature, top-k, top-p and min-p, in that order.

        Tokens tied at a cut-off are all kept. The row's draw then picks along the kept
        tokens in the order of their ids.
        """
