"""Where tensors live: the CPU, an NVIDIA card or a Gaudi. Only here are their own APIs called."""
