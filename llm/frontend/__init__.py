"""Requests, prompts, grammars and the events of a reply: all that is text."""
