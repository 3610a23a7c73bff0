"""The `torch` back end: plain tensor code that the others are checked against."""
