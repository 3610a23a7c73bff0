"""A machine with as little memory as a test says."""

from llm.backends import device

MB = 1 << 20


def set_free_memory(monkeypatch, nbytes):
    """The figure stands still, as it nearly does while tiny models load."""
    monkeypatch.setattr(device, "free_memory", lambda: int(nbytes))
