"""One file for each family. A file here is found by itself; nothing else needs to list it."""
