"""Deadlines: the current scope, the blocks that change it, timers and headers."""
