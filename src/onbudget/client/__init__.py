"""The HTTP clients: the connection pool, and one thin adapter for each library."""
