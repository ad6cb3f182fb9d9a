"""Fault injection, load, the drill and the demo."""
