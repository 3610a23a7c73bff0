"""The `cuda` back end: cuBLAS, Triton kernels and CUDA graphs."""
