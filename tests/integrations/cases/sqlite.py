"""sqlite3 and aiosqlite. `pause` makes a query take a known time on any machine."""

import sqlite3
import time

import aiosqlite

from tests.integrations.case import SLOW, Case

SLOW_QUERY = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE pause() < {until}) "
    "SELECT count(*) FROM n"
)


def pause():
    time.sleep(0.001)
    return time.monotonic()


def slow_query(seconds=SLOW):
    return SLOW_QUERY.format(until=time.monotonic() + seconds)


class Sqlite(Case):
    library, error = "sqlite3", sqlite3.OperationalError
    uses_a_socket = has_own_timeout = False

    def open(self, port):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.create_function("pause", 0, pause)

    def quick(self):
        assert self.db.execute("SELECT 7").fetchall() == [(7,)]

    def slow(self, seconds=SLOW):
        self.db.execute(slow_query(seconds)).fetchall()

    def close(self):
        self.db.close()


class Aiosqlite(Sqlite):
    library = "aiosqlite"

    async def open(self, port):
        self.db = await aiosqlite.connect(":memory:")
        await self.db.create_function("pause", 0, pause)

    async def quick(self):
        assert await self.db.execute_fetchall("SELECT 7") == [(7,)]

    async def slow(self, seconds=SLOW):
        await self.db.execute_fetchall(slow_query(seconds))

    async def close(self):
        await self.db.close()


CASES = [Sqlite, Aiosqlite]
