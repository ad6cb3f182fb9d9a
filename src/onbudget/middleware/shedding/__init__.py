"""The shedding layer: answer 503 to requests that could not finish in time."""
