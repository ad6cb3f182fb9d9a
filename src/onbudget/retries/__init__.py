"""The call engine: the rules for attempts, and the runners that follow them."""
