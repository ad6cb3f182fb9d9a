"""Where idempotency keys are kept. A new store implements `KeyStore`; `app_stores` opens it."""
