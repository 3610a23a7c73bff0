"""The `hpu` back end: static shapes in plain torch, as a Gaudi needs them. It runs anywhere."""
