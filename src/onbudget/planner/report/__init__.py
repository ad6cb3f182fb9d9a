"""Show a plan in a terminal or as an HTML page."""
