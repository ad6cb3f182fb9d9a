import asyncio
import pickle
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from sqlalchemy import event, exc, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from starlette.responses import Response

from onbudget import DeadlineExceeded, Middleware, deadline
from onbudget.deadlines.scope import request_deadline
from tests.integrations.case import SLOW, run
from tests.integrations.cases import orm
from tests.integrations.test_conformance import BUDGET, app_that, case  # noqa: F401
from tests.middleware.asgi import Caller

every_driver = pytest.mark.parametrize("case", orm.CASES, indirect=True)
both_pools = pytest.mark.parametrize("case", orm.CASES[:2], indirect=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orm_orders"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
async def db(case):  # noqa: F811
    """An engine with one connection, and an empty table."""

    def create(connection):
        Base.metadata.drop_all(connection)
        Base.metadata.create_all(connection)
        connection.commit()

    await run(case.open, case.port, pool_size=1, pool_pre_ping=True, pool_timeout=SLOW)
    await run(case.use, create)
    return case


async def count(db):
    return await run(db.use, lambda c: c.scalar(text("SELECT count(*) FROM orm_orders")))


@asynccontextmanager
async def pool_is_empty(db):
    if db.engine is db.sync_engine:
        with db.engine.connect():
            yield
    else:
        async with db.engine.connect():
            yield


@every_driver
async def test_a_cut_keeps_the_connection_and_shows_no_parameters(db):
    def work(connection):
        sql = f"SELECT CAST(:secret AS TEXT) FROM ({db.slow_sql()}) AS slow"
        with deadline(BUDGET):
            connection.execute(text(sql), {"secret": "hunter2"})

    for _ in range(2):
        with pytest.raises(exc.OperationalError, match="ran out during a query") as caught:
            await run(db.use, work)
    assert "hunter2" not in f"{caught.value} {caught.value!r} {caught.value.__cause__}"
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), DeadlineExceeded)
    with pytest.raises(DeadlineExceeded), deadline(0):
        await run(db.slow)
    await run(db.quick)
    assert (db.connects, db.sync_engine.pool.checkedout()) == (1, 0)


@every_driver
async def test_a_cut_in_a_savepoint_or_a_flush_rolls_back(db):
    def work(connection):
        with Session(connection) as session, session.begin():
            session.add(Order(id=1))
            with session.begin_nested(), deadline(BUDGET):
                session.add(Order(id=text(f"(SELECT 2 FROM ({db.slow_sql()}) AS slow)")))
                session.query(Order).all()

    with pytest.raises(DeadlineExceeded):
        await run(db.use, work)
    assert (await count(db), db.connects) == (0, 1)


@every_driver
async def test_cuts_at_any_moment_of_a_first_connection_break_nothing(case):  # noqa: F811
    await run(case.open, case.port, pool_size=1, pool_pre_ping=True)
    for milliseconds in range(0, 24, 2):
        with suppress(DeadlineExceeded), deadline(milliseconds / 1000):
            await run(case.slow, 0.01)
        assert case.sync_engine.pool.checkedout() == 0
    await run(case.quick)
    assert case.sync_engine.dialect.server_version_info


@both_pools
async def test_a_wait_for_the_pool_ends_at_the_deadline_and_at_a_disconnect(db):
    async with pool_is_empty(db):
        with pytest.raises(exc.TimeoutError, match="for the SQLAlchemy pool"), deadline(BUDGET):
            await run(db.quick)
        app = app_that(lambda: run(db.quick))
        caller = Caller(Middleware(app, budget=SLOW))
        await asyncio.sleep(BUDGET)
        caller.leave()
        assert isinstance(await asyncio.wait_for(app.ended, SLOW / 2), DeadlineExceeded)
        await caller
        with deadline(SLOW / 2):
            patient = asyncio.ensure_future(run(db.quick))
        await asyncio.sleep(BUDGET)
    await patient


@both_pools
async def test_the_pools_own_timeout_still_applies(case):  # noqa: F811
    await run(case.open, case.port, pool_size=1, pool_timeout=BUDGET)
    async with pool_is_empty(case):
        with pytest.raises(exc.TimeoutError, match="QueuePool limit"), deadline(SLOW / 2):
            await run(case.quick)


def transaction_route(db, work):
    async def app(scope, receive, send):
        await run(db.use, work)
        await Response(status_code=201)(scope, receive, send)

    guarded = Middleware(app, budget=0.3, routes={"POST /": {"transaction": True}})

    async def post():
        return await Caller(guarded, "POST", headers={"Idempotency-Key": "order-1"})

    return post


@every_driver
async def test_nothing_after_a_commit_is_cut_or_run_again(db):
    def work(connection):
        with Session(connection) as session:
            session.add(order := Order())
            session.commit()
            db.ask(session, 0.35)
            session.refresh(order)

    post = transaction_route(db, work)
    assert (await post()).status == 504
    repeat = await post()
    assert (repeat.status, repeat.replayed, await count(db)) == (201, True, 1)


@every_driver
async def test_a_cut_before_the_commit_frees_the_key(db):
    def work(connection):
        with Session(connection) as session:
            session.add(Order())
            session.flush()
            db.ask(session, pauses.pop(0))
            session.commit()

    pauses = [SLOW, None]
    post = transaction_route(db, work)
    assert (await post()).status == 504
    repeat = await post()
    assert (repeat.replayed, pauses, await count(db)) == (False, [], 1)


@pytest.mark.parametrize("case", orm.CASES[:1], indirect=True)
async def test_a_commit_is_noted_on_a_driver_that_we_do_not_know(case):  # noqa: F811
    def work(connection):
        connection.execute(text("SELECT 1"))
        connection.commit()
        return request_deadline().has_committed

    await run(case.open, None, connect_args={"factory": partial(sqlite3.Connection)})
    event.remove(case.engine, "connect", case.on_connect)
    app = app_that(lambda: run(case.use, work))
    await Caller(Middleware(app), "POST")
    assert await app.ended is True


BESIDE_SENTRY = """
import sys, pytest, sentry_sdk, onbudget
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration
from tests.integrations.cases.orm import SqlalchemyOnSqlite

def sentry():
    sentry_sdk.init(default_integrations=False, integrations=[SqlalchemyIntegration()])

for step in (sentry, lambda: onbudget.instrument("sqlalchemy"))[::int(sys.argv[1])]:
    step()
case = SqlalchemyOnSqlite()
case.open(None)
case.quick()
with pytest.raises(onbudget.DeadlineExceeded) as caught, onbudget.deadline(0.05):
    case.slow()
case.quick()
assert isinstance(caught.value, case.error) and case.connects == 1
"""


@pytest.mark.parametrize("order", ["1", "-1"], ids=["Sentry first", "Sentry last"])
def test_it_works_beside_sentry(order):
    subprocess.run([sys.executable, "-c", BESIDE_SENTRY, order], check=True, timeout=60)
