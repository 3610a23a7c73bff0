"""`hotslot bench`: load for any OpenAI-compatible server."""
