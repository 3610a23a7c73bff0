"""`hotslot chat`: a terminal chat with any OpenAI-compatible server."""
