"""What the integrations of the HTTP libraries share."""
