"""Turns requests into jobs for the engine, and the engine's tokens into a reply's events."""
