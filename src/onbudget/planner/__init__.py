"""Compute a ladder of timeouts from latencies and an SLO."""
