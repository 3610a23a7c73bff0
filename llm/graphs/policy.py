"""Buckets and the long-prefill bypass. Integers only; no tensors."""

from dataclasses import dataclass

from llm.engine.rows import BLOCK_TOKENS, Chunk, blocks_for


@dataclass(frozen=True)
class GraphPolicy:
    max_step_tokens: int
    max_decode_tokens: int
    max_capture_tokens: int
    block_tokens: int = BLOCK_TOKENS

    def bucket(self, tokens: int) -> int:
        """Powers of two, ending at the step's token budget."""
        return min(1 << (tokens - 1).bit_length(), self.max_step_tokens)

    def choose(self, chunks: list[Chunk]) -> int | None:
        """The bucket whose graph replays this step, or None to bypass the graphs."""
        bucket = self.bucket(sum(chunk.length for chunk in chunks))
        contexts = [blocks_for(c.start, self.block_tokens) for c in chunks if c.is_prompt]
        if contexts and bucket + sum(contexts) * self.block_tokens > self.max_capture_tokens:
            return None
        return bucket

    def reachable_buckets(self) -> list[int]:
        """Every bucket that `choose` can return, largest first."""
        powers = range(self.max_step_tokens.bit_length() + 1)
        largest = max(self.max_capture_tokens, self.bucket(self.max_decode_tokens))
        buckets = {self.bucket(1 << power) for power in powers}
        return sorted((bucket for bucket in buckets if bucket <= largest), reverse=True)
