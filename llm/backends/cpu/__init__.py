"""The `cpu` back end: C kernels, and graphs that are recorded lists of them."""
