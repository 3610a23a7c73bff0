"""Which pages hold each sequence's state. Integers only; no tensors."""
