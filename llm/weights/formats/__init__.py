"""Reads quantized safetensors checkpoints. `detect` picks a format, and `decoder` applies it."""
