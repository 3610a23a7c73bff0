"""Measures replicas on Ray Serve."""
