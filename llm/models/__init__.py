"""Turns a model's config into blocks. Each family is one file in `families`."""
