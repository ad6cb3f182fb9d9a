"""One face for every instrumented library, so that one suite runs against them all."""

import asyncio
import inspect

SLOW = 20
"""Seconds. A test that takes this long has failed to stop the operation."""


class Case:
    """A subclass writes each method with `def`, which then runs in a thread, or `async def`."""

    library: str
    """Its name in `instrument()`."""
    error: type | None = None
    """The library's own error class, which the `DeadlineExceeded` must also be."""
    has_pool = False
    """With `open(pool_size=1)`, a second operation waits for the first."""
    uses_a_socket = has_own_timeout = stops_on_disconnect = True

    def server(self, request):
        """The TCP port of a real server on loopback, or `None` if the library uses no socket."""

    def open(self, port, *, timeout=None, pool_size=None):
        """Connect. `timeout` is the user's own limit on one operation."""

    def quick(self):
        """An operation that ends at once. It checks that the answer is its own."""
        raise NotImplementedError

    def slow(self, seconds=SLOW):
        """An operation that the server holds up. It cleans up as a user would after an error."""
        raise NotImplementedError

    def still_running(self):
        """Whether the server is still working on `slow`. `None` if nothing can stop that."""

    def close(self):
        pass


async def run(method, *args, **options):
    if inspect.iscoroutinefunction(method):
        return await method(*args, **options)
    return await asyncio.to_thread(method, *args, **options)
