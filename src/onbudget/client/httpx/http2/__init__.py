"""HTTP/2 connections, on the h2 library.

httpcore2's own fail healthy requests: all of them at a GOAWAY, and the neighbours of one that is
cancelled or times out. Here each request fails alone, and only for a reason of its own.
"""
