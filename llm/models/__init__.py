"""Checkpoints, model families and the decoder."""
