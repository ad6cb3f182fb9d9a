"""Where limits and idempotency keys are kept."""
