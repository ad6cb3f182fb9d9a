"""Run a WSGI app as an ASGI app."""
