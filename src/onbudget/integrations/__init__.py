"""One file for each library that `instrument()` puts under the deadline.

Each has `install(patches)`, and holds no rule: those are in `deadlines/waits.py`.
"""
