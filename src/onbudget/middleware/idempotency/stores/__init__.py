"""Where idempotency keys are kept. A new store implements `KeyStore`; `opening` chooses it."""
