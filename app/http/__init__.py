"""Routes, errors, server-sent events and metrics."""
