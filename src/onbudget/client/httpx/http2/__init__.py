"""HTTP/2 connections, on the h2 library.

httpcore2's own connections fail healthy requests: all of them at a GOAWAY, and the others on a
connection when one is cancelled or times out. Here a request fails only for its own reasons.
"""
