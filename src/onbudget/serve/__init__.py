"""`onbudget serve`: the supervisor, its workers and their connections."""

MAX_WORKERS = 256
