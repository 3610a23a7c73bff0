"""Wire formats: each decodes into the one request, and renders the one event stream."""
