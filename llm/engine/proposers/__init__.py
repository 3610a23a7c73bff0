"""Ways to draft tokens for speculative decoding."""
