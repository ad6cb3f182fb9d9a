"""Readers of latency files, one a format. `formats` says what each must have, and picks one."""
