"""SQLAlchemy on each driver."""

import tempfile
from functools import partial

from sqlalchemy import AsyncAdaptedQueuePool, create_engine, event, exc, text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.integrations.case import SLOW, Case
from tests.integrations.cases.sqlite import pause, slow_query


class SqlalchemyOnSqlite(Case):
    library, error, has_pool = "sqlalchemy", exc.OperationalError, True
    uses_a_socket = has_own_timeout = False
    dialect, create = "sqlite", staticmethod(create_engine)
    folder = None

    def url(self, port):
        self.folder = self.folder or tempfile.TemporaryDirectory()
        return f"{self.dialect}:///{self.folder.name}/db"

    def slow_sql(self, seconds=SLOW):
        return slow_query(seconds)

    def open(self, port, *, pool_size=2, **options):
        self.engine = self.create(self.url(port), pool_size=pool_size, max_overflow=0, **options)
        self.sync_engine, self.connects = getattr(self.engine, "sync_engine", self.engine), 0
        event.listen(self.sync_engine, "connect", self.on_connect)

    def on_connect(self, connection, record):
        self.connects += 1
        if "sqlite" in self.dialect:
            connection.create_function("pause", 0, pause)

    def ask(self, connection, seconds=None):
        if seconds is None:
            assert connection.scalar(text("SELECT 7")) == 7
        else:
            connection.execute(text(self.slow_sql(seconds)))

    def use(self, work, *args):
        with self.engine.connect() as connection:
            return work(connection, *args)

    def quick(self):
        self.use(self.ask)

    def slow(self, seconds=SLOW):
        self.use(self.ask, seconds)

    def close(self):
        self.engine.dispose()
        if self.folder:
            self.folder.cleanup()


class Async:
    create = staticmethod(partial(create_async_engine, poolclass=AsyncAdaptedQueuePool))

    async def use(self, work, *args):
        async with self.engine.connect() as connection:
            return await connection.run_sync(work, *args)

    async def quick(self):
        await self.use(self.ask)

    async def slow(self, seconds=SLOW):
        await self.use(self.ask, seconds)

    async def close(self):
        await self.engine.dispose()
        if self.folder:
            self.folder.cleanup()


class SqlalchemyOnAiosqlite(Async, SqlalchemyOnSqlite):
    dialect = "sqlite+aiosqlite"


class SqlalchemyOnPsycopg(SqlalchemyOnSqlite):
    dialect, uses_a_socket = "postgresql+psycopg", True

    def server(self, request):
        self.postgres = request.getfixturevalue("postgres")
        return self.postgres.port

    def url(self, port):
        option = "ssl" if "asyncpg" in self.dialect else "sslmode"
        return f"{self.dialect}://postgres@127.0.0.1:{port}/postgres?{option}=disable"

    def slow_sql(self, seconds=SLOW):
        return f"SELECT 1 FROM pg_sleep({seconds})"

    def still_running(self):
        return self.postgres.running()


class SqlalchemyOnPsycopg2(SqlalchemyOnPsycopg):
    dialect = "postgresql+psycopg2"


class SqlalchemyOnAsyncPsycopg(Async, SqlalchemyOnPsycopg):
    pass


class SqlalchemyOnAsyncpg(Async, SqlalchemyOnPsycopg):
    dialect = "postgresql+asyncpg"


CASES = [
    SqlalchemyOnSqlite,
    SqlalchemyOnAiosqlite,
    SqlalchemyOnPsycopg,
    SqlalchemyOnPsycopg2,
    SqlalchemyOnAsyncPsycopg,
    SqlalchemyOnAsyncpg,
]
