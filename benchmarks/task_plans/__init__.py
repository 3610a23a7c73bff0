"""How evenly the kernels' task plans load many threads: a calculation, with nothing timed."""
