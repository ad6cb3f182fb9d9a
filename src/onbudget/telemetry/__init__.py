"""Metrics, spans and logs. While nothing collects them, they cost one check for each request."""
