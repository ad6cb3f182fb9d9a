import itertools

import redis
import redis.asyncio
from redis.backoff import NoBackoff

from tests.integrations.case import SLOW, Case


class Redis(Case):
    library, error, has_pool, package = "redis", redis.TimeoutError, True, redis

    def server(self, request):
        self._server, self.numbers = request.getfixturevalue("redis_server"), itertools.count()
        return self._server.port

    def open(self, port, *, timeout=None, pool_size=None):
        options = {"host": "127.0.0.1", "port": port, "socket_timeout": timeout}
        if timeout:
            options["retry"] = self.package.retry.Retry(NoBackoff(), 0)
        if pool_size:
            options = {"connection_pool": self.package.BlockingConnectionPool(pool_size, **options)}
        self.client = self.package.Redis(**options)

    def quick(self):
        assert int(self.client.echo(number := next(self.numbers))) == number

    def slow(self, seconds=SLOW):
        self.client.blpop("nothing", seconds)

    def still_running(self):
        return self._server.client.info("clients")["blocked_clients"]

    def close(self):
        self.client.connection_pool.disconnect()


class AsyncRedis(Redis):
    package = redis.asyncio

    async def open(self, port, **options):
        super().open(port, **options)

    async def quick(self):
        assert int(await self.client.echo(number := next(self.numbers))) == number

    async def slow(self, seconds=SLOW):
        await self.client.blpop("nothing", seconds)

    async def close(self):
        await self.client.connection_pool.disconnect()


CASES = [Redis, AsyncRedis]
