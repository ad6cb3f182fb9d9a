import asyncio
import itertools
import sqlite3
import sys
import threading
import time
import weakref
from contextlib import closing, contextmanager

import aiosqlite
import pytest

import onbudget
from onbudget import DeadlineExceeded, Middleware, deadline
from onbudget.middleware.idempotency.stores import sqlite_file
from tests.integrations.case import SLOW
from tests.integrations.cases.sqlite import pause, slow_query
from tests.integrations.test_conformance import app_that
from tests.middleware.asgi import Caller

BUDGET = 0.05


@pytest.fixture
def connect(tmp_path):
    opened = []

    def connect(**options):
        options = {"timeout": SLOW, "check_same_thread": False} | options
        opened.append(db := sqlite3.connect(tmp_path / "db", **options))
        db.create_function("pause", 0, pause)
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE IF NOT EXISTS t (n)")
        return db

    with onbudget.instrument("aiosqlite"):
        yield connect
    for db in opened:
        db.close()


@contextmanager
def is_cut(budget=BUDGET):
    began = time.monotonic()
    with pytest.raises(DeadlineExceeded) as caught, deadline(budget):
        yield
    assert isinstance(caught.value, sqlite3.OperationalError)
    assert time.monotonic() - began < SLOW / 2


def rows(db):
    return [n for (n,) in db.execute("SELECT n FROM t")]


def slow_after(count):
    """A query whose first rows come at once."""
    return "SELECT 1 UNION ALL " * count + f"SELECT * FROM ({slow_query()})"


FETCHES = {
    "fetchall": lambda cursor: cursor.fetchall(),
    "fetchmany": lambda cursor: cursor.fetchmany(10**9),
    "fetchone": lambda cursor: all(iter(cursor.fetchone, None)),
    "iteration": all,
}


@pytest.mark.parametrize("fetch", FETCHES.values(), ids=FETCHES)
@pytest.mark.parametrize("endless", [False, True], ids=["a slow row", "endless rows"])
def test_fetching_is_cut(connect, fetch, endless):
    db = connect()
    many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 3e7) "
    with is_cut():
        cursor = db.execute(many + "SELECT i FROM n" if endless else slow_after(8))
        fetch(cursor)
    assert rows(db) == []


def test_rows_are_the_same_inside_a_deadline(connect):
    db = connect()
    db.executemany("INSERT INTO t VALUES (?)", zip(range(50_000)))
    with deadline(SLOW):
        cursor = db.execute("SELECT n FROM t")
        assert iter(cursor) is cursor
        got = [cursor.fetchone(), *itertools.islice(cursor, 40_000), *cursor.fetchmany(size=5)]
        assert got + cursor.fetchall() == list(zip(range(50_000)))
        assert cursor.fetchone() is None


@pytest.mark.parametrize("mode", ["", None])
def test_executemany_is_cut_and_leaves_no_half_of_a_transaction(connect, mode):
    db = connect(isolation_level=mode)
    if mode is None:
        db.execute("BEGIN")
    with is_cut():
        db.executemany("INSERT INTO t VALUES (?)", zip(range(10**7)))
    assert rows(db) == []


def test_a_script_is_cut_but_not_the_commit_before_it(connect):
    db = connect()
    db.execute("INSERT INTO t VALUES (1)")
    with is_cut():
        db.executescript(f"{slow_query()}; INSERT INTO t VALUES (2)")
    with deadline(0):
        db.executescript("BEGIN; INSERT INTO t VALUES (3); COMMIT")
    assert rows(connect()) == [1, 3]


def leave_block(db):
    with db:
        pass


MODES = [{}, {"isolation_level": None}]
if sys.version_info >= (3, 12):
    MODES += [{"autocommit": True}, {"autocommit": False}]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "commit", [lambda db: db.commit(), lambda db: db.execute("commit"), leave_block]
)
def test_the_rest_of_a_transaction_that_was_rolled_back_is_not_committed(connect, mode, commit):
    connect()
    db = sqlite3.connect(connect().execute("PRAGMA database_list").fetchall()[0][2], **mode)
    db.create_function("pause", 0, pause)
    if not db.in_transaction:
        db.execute("BEGIN")
    db.execute("INSERT INTO t VALUES (1)")
    with is_cut():
        db.execute(f"INSERT INTO t {slow_query()}")
    with pytest.raises(DeadlineExceeded, match="rolled back"):
        db.execute("INSERT INTO t VALUES (2)")
    with pytest.raises(DeadlineExceeded, match="rolled back"):
        commit(db)
    db.execute("INSERT INTO t VALUES (3)")
    db.commit()
    db.close()
    assert rows(connect()) == [3]


def test_rollback_works_after_a_cut_write_and_a_cut_read_keeps_the_transaction(connect):
    db = connect(isolation_level=None)
    db.execute("BEGIN")
    with is_cut():
        db.execute(f"INSERT INTO t {slow_query()}")
    db.execute("ROLLBACK")
    db.execute("BEGIN")
    db.execute("INSERT INTO t VALUES (1)")
    with is_cut():
        db.execute(slow_query())
    db.execute("COMMIT")
    assert rows(connect()) == [1]


def test_an_open_cursor_does_not_carry_the_interrupt_to_the_commit(connect):
    db = connect()
    db.executemany("INSERT INTO t VALUES (?)", zip(range(5)))
    with is_cut(4 * BUDGET):
        outer = db.execute("SELECT n FROM t")
        db.execute(slow_query())
    db.commit()
    assert len(rows(connect())) == 5
    with pytest.raises(DeadlineExceeded):
        outer.fetchall()


def test_a_cursor_that_has_time_left_is_not_interrupted(connect):
    db = connect()
    db.executemany("INSERT INTO t VALUES (?)", zip(range(5)))
    outer = db.execute("SELECT n FROM t")
    with is_cut():
        db.execute(slow_query(2 * BUDGET)).fetchall()
    assert len(outer.fetchall()) == 5


def test_a_cut_that_races_with_the_end_of_a_statement_hits_no_other(connect):
    db = connect()
    for number in range(150):
        db.execute("INSERT INTO t VALUES (?)", (number,))
        try:
            with deadline(0.002 + number % 10 / 5000):
                kept = db.execute("SELECT n FROM t")
                assert len(list(db.execute("SELECT pause() FROM (VALUES (1), (2))"))) == 2
        except DeadlineExceeded:
            pass
        db.commit()
        kept = None
    assert len(rows(db)) == 150 and kept is None


def test_a_thread_that_shares_the_connection_is_not_interrupted(connect):
    db, results = connect(), []
    db.create_function("pause", 0, lambda: started.set() or pause())
    started = threading.Event()

    def other():
        with deadline(SLOW):
            results.append(db.execute(slow_query(6 * BUDGET)).fetchall())

    (thread := threading.Thread(target=other)).start()
    started.wait()
    with is_cut(0.01):
        db.execute(slow_query())
    thread.join()
    assert results


async def test_tasks_that_share_an_aiosqlite_connection_keep_their_rows(connect):
    async with aiosqlite.connect(":memory:") as db:
        await db.create_function("pause", 0, pause)
        theirs = await db.execute("VALUES (1), (2), (3)")
        with is_cut():
            await (await db.execute(slow_query(2 * BUDGET))).fetchall()
        assert len(await theirs.fetchall()) == 3


def test_a_wait_for_a_lock_ends_and_the_users_own_timeout_holds(connect):
    holder, db = connect(), connect()
    holder.execute("BEGIN IMMEDIATE")
    with is_cut():
        db.execute("INSERT INTO t VALUES (1)")
    with deadline(SLOW / 4):
        assert db.execute("PRAGMA busy_timeout").fetchall() == [(SLOW * 1000,)]
        db.execute("PRAGMA busy_timeout = 10")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            db.execute("INSERT INTO t VALUES (1)")
    assert db.execute("PRAGMA busy_timeout").fetchall() == [(10,)]


def test_a_commit_waits_for_its_lock_past_the_deadline(connect):
    reader, db = connect(isolation_level=None), connect()
    reader.execute("BEGIN")
    rows(reader)
    with deadline(4 * BUDGET):
        db.execute("INSERT INTO t VALUES (1)")
        (release := threading.Timer(8 * BUDGET, reader.rollback)).start()
        db.commit()
    release.join()
    assert rows(reader) == [1]


def test_the_users_classes_and_callbacks_stay(connect):
    class Mine(sqlite3.Connection):
        def cursor(self):
            return super().cursor(MyCursor)

    class MyCursor(sqlite3.Cursor):
        def execute(self, sql, *, note):
            seen.append(note)
            return super().execute(sql)

    def no_pragmas(action, *_):
        return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_PRAGMA else sqlite3.SQLITE_OK

    seen, ticks = [], []
    with closing(sqlite3.dbapi2.connect(":memory:", 5, 0, None, True, Mine)) as db:
        db.create_function("pause", 0, pause)
        db.set_progress_handler(lambda: ticks.append(1), 1)
        db.set_authorizer(no_pragmas)
        db.row_factory = sqlite3.Row
        with is_cut():
            db.cursor().execute(slow_query(), note="mine")
        ticks.clear()
        assert db.execute("SELECT 1 AS n").fetchone()["n"] == 1
    assert isinstance(db, Mine) and seen == ["mine"] and ticks


def test_a_dropped_cursor_and_connection_are_freed_at_once(connect):
    with deadline(SLOW):
        db = sqlite3.connect(":memory:")
        cursor = db.execute("VALUES (1), (2), (3), (4), (5)")
        assert len(list(itertools.islice(cursor, 3))) == 3
        db.close()
        references = weakref.ref(cursor), weakref.ref(db)
        del cursor, db
        assert [each() for each in references] == [None, None]


def test_a_connection_can_be_initialised_again(connect):
    db = connect()
    db.__init__(":memory:")
    assert db.execute("SELECT 1").fetchall() == [(1,)]


def test_undo_frees_open_connections_too():
    with onbudget.instrument("sqlite3"):
        db = sqlite3.connect(":memory:")
    with deadline(0), closing(db), closing(sqlite3.connect(":memory:")) as later:
        assert list(db.execute("SELECT 1")) == [(1,)]
    assert type(later) is sqlite3.Connection


def test_our_own_key_store_is_never_cut(connect, tmp_path):
    with deadline(0), closing(sqlite_file.connect(tmp_path / "keys")) as db:
        assert db.execute("SELECT 1").fetchall() == [(1,)]


async def test_a_write_is_cut_at_overrun_inside_a_transaction(connect):
    db = connect()

    def work():
        with db:
            db.execute("INSERT INTO t VALUES (1)")
            db.execute(slow_query())

    app = app_that(lambda: asyncio.to_thread(work))
    assert (await Caller(Middleware(app, budget=BUDGET, overrun=BUDGET), "POST")).status == 504
    assert isinstance(await app.ended, DeadlineExceeded)
    assert rows(db) == []


async def test_a_transaction_with_a_refused_write_is_not_committed(connect):
    async def work():
        db.execute("INSERT INTO t VALUES (1)")
        await asyncio.sleep(0.25)
        with pytest.raises(DeadlineExceeded, match="No time was left"):
            db.execute("INSERT INTO t VALUES (2)")
        db.commit()

    db, app = connect(), app_that(work)
    await Caller(Middleware(app, budget=0.2, routes={"POST /": {"transaction": True}}), "POST")
    assert "rolled back" in str(await app.ended)
    assert rows(db) == []
