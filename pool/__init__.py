"""The graph queue: slots, leases and the waiting line."""
