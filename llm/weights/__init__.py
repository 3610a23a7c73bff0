"""Finds a checkpoint and reads its tensors."""
