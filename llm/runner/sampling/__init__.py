"""What happens to a row of logits before a back end draws from it."""
