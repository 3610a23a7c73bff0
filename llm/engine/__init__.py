"""The continuous-batching loop and its bookkeeping."""
