"""Facts about HTTP that clients, the middleware and the planner all use."""
