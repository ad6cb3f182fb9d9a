"""The idempotency layer: a write with a key runs once."""
