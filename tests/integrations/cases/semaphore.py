import asyncio

from tests.integrations.case import SLOW, Case


class AsyncioSemaphore(Case):
    library = "asyncio"
    uses_a_socket = has_own_timeout = False

    async def open(self, port, **_):
        self.semaphore = asyncio.BoundedSemaphore(1)

    async def quick(self):
        async with self.semaphore:
            assert self.semaphore.locked()

    async def slow(self, seconds=SLOW):
        await self.semaphore.acquire()
        holder = asyncio.get_running_loop().call_later(seconds, self.semaphore.release)
        try:
            await self.quick()
        except BaseException:
            holder.cancel()
            self.semaphore.release()
            raise


CASES = [AsyncioSemaphore]
