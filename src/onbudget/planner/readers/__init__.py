"""Readers of latency files, one a format. Each has NAME, `recognises(source)` and `rows(source)`."""
