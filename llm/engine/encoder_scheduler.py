"""Packs whole inputs into an encoder's steps. Integers only; no tensors."""

from llm.engine.scheduler import Scheduler
from llm.step import Chunk


class EncoderScheduler(Scheduler):
    """Every token sees its whole input, so no input is cut, and none has a prefix to share."""

    def _prompt_chunks(self, budget: int, is_awaited: bool, may_admit: bool) -> list[Chunk]:
        """Takes inputs in their fair order while they fit. The first always does."""
        allowance = self.pacer.allowance if is_awaited else self.pacer.full_allowance
        chunks: list[Chunk] = []
        interrupted = [each for each in self.running if not each.awaits_token]
        inputs = [*interrupted, *self.waiting]
        while inputs and allowance > 0:
            choice = self._order.choose(inputs)
            inputs.remove(sequence := choice.claim)
            budget -= sequence.length
            if chunks and budget < 0:
                break
            if sequence not in self.running:
                self._admit(sequence)
            chunks.append(sequence.next_chunk(sequence.length, 1, True))
            self._order.charge(choice, work := self.pacer.work(0, sequence.length))
            allowance -= work
        return chunks
