"""Outbound: the drivers that wait and send, and one thin adapter for each library."""
