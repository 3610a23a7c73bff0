"""Constrains a reply to a schema, a pattern or the offered tools, with llguidance."""
