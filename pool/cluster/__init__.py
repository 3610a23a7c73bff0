"""Replicas on Ray Serve, behind the same two calls as a local model."""
