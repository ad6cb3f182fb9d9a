"""Where an app keeps its state: its name, its folder and its connection to Redis."""
