"""Runs models in processes of their own: one for each card, or for each NUMA node of a CPU."""
