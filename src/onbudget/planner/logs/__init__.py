"""Plan from measured traffic: what it shows, what it cannot show, and the ladder for it."""
