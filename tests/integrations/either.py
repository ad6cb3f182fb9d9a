"""Write one test for a library's sync and async clients."""

import asyncio
import inspect


def caller(is_async):
    """`await call(method, ...)` runs a sync client's method in a thread."""

    async def call(method, *args, **options):
        if not is_async:
            return await asyncio.to_thread(method, *args, **options)
        result = method(*args, **options)
        return await result if inspect.isawaitable(result) else result

    return call
