"""The budget layer: answer 504 on time, and stop the handler."""
