"""Triton kernels, each with the function that launches it.

An input may be some columns of a wider tensor, so its rows have a stride. Results are contiguous.
Offsets into the cache can pass 2^31, so a page's number is widened before it is multiplied.
"""
