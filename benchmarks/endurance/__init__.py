"""Whether a server stays correct, and its size, under a burst, reloads and a long soak."""
