"""`onbudget serve`: the supervisor, its workers and their connections."""
