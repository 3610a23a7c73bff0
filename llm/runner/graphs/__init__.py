"""Which graph a step replays, or whether it runs eagerly."""
