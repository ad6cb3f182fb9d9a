"""What version 0.1 stored, and its workers beside ours during an upgrade."""

import hashlib
import sqlite3
import time
from contextlib import closing

from msgspec.msgpack import encode

from onbudget.middleware.idempotency.stores.protocol import Record, Response
from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeyStore
from tests.middleware.idempotency.test_contract import has_body, keep, new_claim

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE records (id TEXT NOT NULL UNIQUE, token TEXT NOT NULL, holder TEXT,
    fingerprint BLOB NOT NULL, expires REAL NOT NULL, claim BLOB NOT NULL, response BLOB);
CREATE INDEX by_expiry ON records (expires);
CREATE INDEX unanswered ON records (expires) WHERE response IS NULL;
PRAGMA user_version = 1;
"""
CLAIM = (
    b"\x88\xa2id\xa1k\xa5token\xa1t\xabfingerprint\xc4\x01f\xa5rerun\xc2\xa3key\xa1k\xa6caller\xc0"
    b"\xa7request\xacPOST /orders\xa7started\xcb?\xf0\x00\x00\x00\x00\x00\x00"
)
ERROR = b"\x83\xa6status\xcd\x01\xa6\xa7headers\x91\x92\xc4\x01a\xc4\x01b\xa4body\xc5\x13\x88"
ERROR += bytes(5000)
REPLAY = Record("done", b"f", Response(422, [(b"a", b"b")], bytes(5000)))


def write_as_0_1(db, key, holder=None, response=None):
    row = (key, "t", holder, b"f", time.time() + 3600, CLAIM)
    db.execute("REPLACE INTO records VALUES (?,?,?,?,?,?,NULL)", row)
    if response:
        db.execute("UPDATE records SET holder = NULL, response = ? WHERE id = ?", (response, key))


def test_sqlite_is_read_whole_and_its_older_worker_goes_on(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / FILE, isolation_level=None)) as older,
        closing(sqlite3.connect(tmp_path / "holder-alive", isolation_level=None)) as holder_lock,
        closing(SqliteKeyStore(tmp_path, limit=64 * 12_000)) as store,
    ):
        holder_lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        older.executescript(SCHEMA)
        write_as_0_1(older, "before", response=ERROR)
        write_as_0_1(older, "running", "holder-alive")
        write_as_0_1(older, "crashed", "holder-dead")
        keep(store, "ours", size=10)
        write_as_0_1(older, "beside", response=ERROR)

        assert store.acquire(new_claim("before")) == store.acquire(new_claim("beside")) == REPLAY
        assert store.acquire(new_claim("running", rerun=True)) == Record("running", b"f")
        assert store.acquire(new_claim("crashed")) == Record("unknown", b"f")
        assert [claim.request for claim in store.unknown_claims()] == ["POST /orders"]
        assert older.execute("PRAGMA user_version").fetchall() == [(1,)]

        for n in range(40):
            keep(store, str(n))
        assert [has_body(store, key) for key in ("before", "beside", "39")] == [False, False, True]


def test_redis_is_read_whole(shared_redis, name):
    records = {
        "done": {"lapses": 0, "response": ERROR},
        "running": {"lapses": time.time() + 3600},
        "crashed": {"lapses": 1},
    }
    for key, fields in records.items():
        slot = hashlib.sha256(key.encode()).hexdigest()[:32]
        common = {"version": 1, "token": "t", "fingerprint": "f", "claim": CLAIM, "doubted": 0}
        shared_redis.client.hset(f"onbudget:{name}:key:{{{slot}}}", mapping=common | fields)
    with closing(RedisKeyStore(shared_redis.url, name)) as store:
        found = [store.acquire(new_claim(key)) for key in records]
        assert found == [REPLAY, Record("running", b"f"), Record("unknown", b"f")]
        assert list(map(encode, store.unknown_claims())) == [CLAIM]
        store.acquire(new_claim("new"))
    slot = hashlib.sha256(b"new").hexdigest()[:32]
    assert shared_redis.client.hget(f"onbudget:{name}:key:{{{slot}}}", "version") == b"2"
