"""The settings, and the flags, variables and file that follow from them."""
