"""Whether a server stays fair, correct and its size, whatever its clients do."""
