"""What the engine and the dispatcher ask of a back end."""

from typing import Protocol, TypeVar

from llm.engine.rows import Chunk, Floats, Pick, Rows

# Sampled in place of a token from logits that are not finite.
NO_TOKEN = -1

Logits = TypeVar("Logits")
Logits_co = TypeVar("Logits_co", covariant=True)


class Graph(Protocol[Logits_co]):
    nbytes: int

    def replay(self, chunks: list[Chunk]) -> Logits_co: ...


class Backend(Protocol[Logits]):
    """Holds the weights. Logits have the rows that the chunks ask for, and last one step."""

    description: str
    captures_graphs: bool
    is_exact: bool  # No bit of a row's logits depends on what shares its step.
    block_bytes: int
    attention_break_even: float  # Tokens of context that double the cost of a token.

    def allocate(self, rows: Rows, blocks: int) -> None:
        """Makes the KV cache, once the memory that the weights leave is known."""

    def run_eager(self, chunks: list[Chunk]) -> Logits: ...

    def capture(self, bucket: int) -> Graph[Logits]:
        """A graph for any step of up to `bucket` tokens."""

    def view(self, logits: Logits, index: int) -> Floats:
        """One row of the logits. What is written to it counts in `sample`."""

    def sample(self, logits: Logits, picks: list[Pick]) -> list[int]:
        """Applies each row's mask, temperature, top-k, top-p and min-p, in that order.

        Tokens tied at a cut-off are all kept. The row's draw then picks along the kept
        tokens in the order of their ids.
        """
