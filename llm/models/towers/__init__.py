"""One file for each family of vision towers."""
