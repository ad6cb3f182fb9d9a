import itertools

from tests.integrations.case import SLOW, Case
from tests.integrations.mongo_server import MONGOD

try:
    import pymongo
except ImportError:
    pymongo = None


class Mongo(Case):
    library, has_pool, client_class = "pymongo", True, "MongoClient"
    error = pymongo and pymongo.errors.ExecutionTimeout

    def server(self, request):
        self.numbers = itertools.count()
        self._fake = None if MONGOD else request.getfixturevalue("fake_mongo")
        return self._fake.port if self._fake else request.getfixturevalue("real_mongo")

    def open(self, port, *, timeout=None, pool_size=None):
        options = {"socketTimeoutMS": timeout and timeout * 1000, "maxPoolSize": pool_size}
        self.client = getattr(pymongo, self.client_class)("127.0.0.1", port, **options)
        self.find = self.client.test.things.find_one

    def quick(self):
        assert self.find(query := {"_id": next(self.numbers)}) == query

    def slow(self, seconds=SLOW):
        return self.find({"_id": 0, "$where": f"sleep({round(seconds * 1000)}) || true"})

    def still_running(self):
        return self._fake and self._fake.busy

    def close(self):
        self.client.close()


class AsyncMongo(Mongo):
    client_class = "AsyncMongoClient"

    async def open(self, port, **options):
        super().open(port, **options)

    async def quick(self):
        assert await self.find(query := {"_id": next(self.numbers)}) == query

    async def slow(self, seconds=SLOW):
        await super().slow(seconds)

    async def close(self):
        await self.client.close()


CASES = [Mongo, AsyncMongo] if pymongo else []
