"""Triton kernels, each with the function that launches it. All tensors are contiguous."""
