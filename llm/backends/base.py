"""What the engine and the dispatcher ask of a back end."""

from typing import Protocol, TypeVar

from llm.engine.rows import Chunk, Rows

# Sampled in place of a token from logits that are not finite.
NO_TOKEN = -1

Logits = TypeVar("Logits")
Logits_co = TypeVar("Logits_co", covariant=True)


class Graph(Protocol[Logits_co]):
    nbytes: int

    def replay(self, chunks: list[Chunk]) -> Logits_co: ...


class Backend(Protocol[Logits]):
    """Holds the weights. Logits have a row for each chunk that samples, and last one step."""

    description: str
    captures_graphs: bool
    block_bytes: int

    def allocate(self, rows: Rows, blocks: int) -> None:
        """Makes the KV cache, once the memory that the weights leave is known."""

    def run_eager(self, chunks: list[Chunk]) -> Logits: ...

    def capture(self, bucket: int) -> Graph[Logits]:
        """A graph for any step of up to `bucket` tokens."""

    def sample(self, logits: Logits, rows: list[int]) -> list[int]:
        """Applies each row's bias, temperature, top-k, top-p and min-p, in that order.

        Tokens tied at a cut-off are all kept. The row's draw then picks along the kept
        tokens in the order of their ids.
        """
