"""Metrics, spans and logs. Until someone listens, they cost one check for each request."""
