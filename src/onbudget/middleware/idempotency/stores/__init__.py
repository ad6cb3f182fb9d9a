"""Where idempotency keys are kept: SQLite or Redis."""
