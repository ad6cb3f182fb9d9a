"""Inbound: one ASGI layer a file, and the server that runs them."""
