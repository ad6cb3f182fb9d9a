"""Stores that are removed, replaced or moved under running workers."""

import asyncio
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import pytest

from onbudget.middleware.idempotency.stores import redis_keys
from onbudget.middleware.idempotency.stores.protocol import Record
from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeyStore
from onbudget.middleware.ratelimit.redis_buckets import RedisBuckets
from onbudget.middleware.ratelimit.shared_buckets import Bucket, shared_buckets
from onbudget.middleware.storage.errors import StoreError
from tests.conftest import ROOT, eventually
from tests.middleware.calls import Handler, call
from tests.middleware.idempotency.test_broken_stores import execute, limit_keys, logged
from tests.middleware.idempotency.test_contract import CREATED, keep, new_claim, timed
from tests.middleware.redis_server import Address, RedisServer, cluster

# SQLite's locks belong to a process, so each worker needs its own.
WORKER = """
import logging, sys
from pathlib import Path
from onbudget.middleware.idempotency.stores.protocol import Claim, Response
from onbudget.middleware.storage.errors import StoreError
from onbudget.middleware.idempotency.stores.sqlite_keys import SqliteKeyStore

logging.basicConfig(filename=sys.argv[2])
keys = SqliteKeyStore(Path(sys.argv[1]))
for line in sys.stdin:
    action, key, token = line.split()
    claim = Claim(key, token, b"f", True, key, None, "POST /", 1.0)
    try:
        ending = [Response(200, [], b"made")] if action == "finish" else []
        record = getattr(keys, action)(claim, *ending)
        print(record.state if record else "ok", flush=True)
    except StoreError:
        print("refused", flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def worker(folder, tmp_path):
    def start():
        command = [sys.executable, "-c", WORKER, folder, tmp_path / "log"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))

        def run(action, key):
            print(action, key, process.pid, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        return run

    with ExitStack() as stack:
        yield start


def remove(folder, pattern):
    for file in list(folder.glob(pattern)):
        file.unlink()


def restore(folder, whole):
    with closing(SqliteKeyStore(backup := folder.with_name("backup"))) as keys:
        keep(keys, "restored")
    if whole:
        folder.rename(folder.with_name("aside"))
        backup.rename(folder)
    else:
        (backup / FILE).replace(folder / FILE)


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        (shutil.rmtree, False),
        (lambda folder: remove(folder, FILE), False),
        (lambda folder: restore(folder, whole=True), True),
        (lambda folder: restore(folder, whole=False), True),
    ],
    ids=["folder removed", "file removed", "folder replaced", "file replaced"],
)
def test_all_workers_go_on_in_one_new_file_with_their_running_writes(
    worker, folder, tmp_path, change, replaced
):
    one, other = worker(), worker()
    assert [one("acquire", "a"), one("finish", "a"), other("acquire", "slow")] == ["ok"] * 3
    change(folder)

    assert one("acquire", "b") == "ok"
    if replaced:
        assert one("acquire", "restored") == "done"
    else:
        assert one("acquire", "slow") == "unknown"  # Its holder has not noticed yet.
    assert other("renew", "slow") == "ok"
    assert [one("acquire", "slow"), other("acquire", "b")] == ["running"] * 2
    assert [other("finish", "slow"), one("acquire", "slow")] == ["ok", "done"]
    assert (tmp_path / "log").read_text().count("ERROR") == 2
    assert execute(folder / FILE, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("pattern", ["*-wal", "*-shm", f"{FILE}-*"])
def test_no_key_is_lost_with_the_files_beside_the_store(worker, folder, pattern):
    one, other, new_worker = worker(), worker(), worker()
    assert [one("acquire", "a"), one("finish", "a"), other("acquire", "slow")] == ["ok"] * 3
    remove(folder, pattern)
    assert new_worker("acquire", "a") == "refused"
    assert [each("acquire", "a") for each in (one, new_worker, other)] == ["done"] * 3
    assert [other("finish", "slow"), one("acquire", "slow")] == ["ok", "done"]
    assert execute(folder / FILE, "PRAGMA integrity_check") == [("ok",)]


def test_a_holder_whose_lock_file_was_removed_makes_another(folder):
    with closing(SqliteKeyStore(folder)) as holder, closing(SqliteKeyStore(folder)) as other:
        holder.acquire(claim := new_claim())
        remove(folder, "holder-*")
        holder.renew(claim)
        assert other.acquire(new_claim(rerun=True)) == Record("running", b"f")


def test_an_outcome_is_kept_though_its_claim_was_removed(folder):
    with closing(SqliteKeyStore(folder)) as holder, closing(SqliteKeyStore(folder)) as new_worker:
        holder.acquire(claim := new_claim())
        shutil.rmtree(folder)
        keep(new_worker, "first")
        holder.finish(claim, CREATED)
        assert new_worker.acquire(new_claim()).response == CREATED


async def test_a_named_store_that_goes_before_its_first_key_is_reported(guard, folder, caplog):
    with closing(SqliteKeyStore(folder / "a")) as earlier:
        keep(earlier, "k")
    app = guard(Handler(), name="a", store_dir=str(folder))
    await call(app)
    shutil.rmtree(folder)
    assert (await call(app, key="k")).status == 201
    [line] = logged(caplog)
    assert "was removed" in line


def test_redis_that_lost_its_keys_logs_an_error(plain_redis, caplog, monkeypatch):
    monkeypatch.setattr(redis_keys, "_CHECK_FOR_LOSS_EVERY", 0)
    with closing(RedisKeyStore(plain_redis.url, "a")) as store:
        store.acquire(claim := new_claim())
        store.finish(claim, CREATED)
        store.finish(claim, None)
        store.release(claim)
        for key in "ab":
            keep(store, key)
        assert not logged(caplog)
        plain_redis.client.flushall()
        for key in "cde":
            keep(store, key)
    [record] = caplog.records
    assert record.levelname == "ERROR"
    assert "has lost idempotency keys" in record.getMessage()


@pytest.mark.parametrize("on_redis", [False, True])
def test_a_renewal_puts_back_lost_claims_with_their_marks(request, folder, caplog, on_redis):
    server = request.getfixturevalue("plain_redis") if on_redis else None

    def open_keys():
        return closing(
            timed(RedisKeyStore, lease=0.05)(server.url, "a") if server else SqliteKeyStore(folder)
        )

    with open_keys() as holder:
        holder.acquire(running := new_claim("running"))
        holder.acquire(answered := new_claim("answered"))
        holder.mark_answered(answered)
        server.client.flushall() if server else shutil.rmtree(folder)
        holder.renew(running)
        holder.renew(answered)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    with open_keys() as successor:
        eventually(lambda: len(successor.unknown_claims()) == 2)
        assert successor.acquire(new_claim("answered", rerun=True)) == Record(
            "unknown", b"f", None, True
        )
        eventually(lambda: successor.acquire(new_claim("running", rerun=True)) is None)


async def test_keys_and_limits_follow_a_switch_over(plain_redis, tmp_path):
    bucket = Bucket.of("all", 0.001, 10**6)
    with (
        RedisServer(tmp_path) as successor,
        Address(plain_redis) as address,
        closing(RedisKeyStore(address.url, "a")) as keys,
        closing(RedisBuckets(address.url, "a", shared_buckets(tmp_path, time.monotonic))) as limits,
    ):
        keys.acquire(running := new_claim())
        await asyncio.to_thread(eventually, lambda: plain_redis.client.keys("*:limit:*"))
        plain_redis.client.execute_command("REPLICAOF", "127.0.0.1", successor.port)
        address.server = successor

        assert keys.acquire(new_claim("new")) is None
        keys.finish(running, CREATED)
        assert keys.acquire(new_claim()).response == CREATED
        async with asyncio.timeout(20):
            while not limit_keys(successor):
                wait = limits.take([bucket])
                await (asyncio.sleep(0.01) if isinstance(wait, float) else wait)


def test_keys_follow_a_cluster_that_has_moved(redis_cluster, tmp_path, name):
    def granted(key):
        with suppress(StoreError):
            return keys.acquire(new_claim(key)) is None

    with Address(None) as address, closing(RedisKeyStore(address.url, name)) as keys:
        with cluster(tmp_path) as nodes:
            address.server = nodes[0]
            assert granted("before")
        address.server = redis_cluster[0]
        assert [granted(str(n)) for n in range(6)][1:] == [True] * 5


def test_redis_is_not_sent_a_bare_hello(plain_redis):
    """Redis 6.0 refuses it. `REDIS_SERVER` runs these tests against such a server."""
    sent = []
    with (
        plain_redis.client.monitor() as monitor,
        closing(RedisKeyStore(plain_redis.url, "a")) as keys,
    ):
        keys.release(new_claim())
        while not sent or not sent[-1].startswith("EVAL"):
            sent.append(monitor.next_command()["command"])
    assert "HELLO" not in sent


def test_a_script_reaches_its_node_while_another_node_is_down(tmp_path, name):
    def granted(key):
        with suppress(StoreError):
            return keys.acquire(new_claim(key)) is None

    with cluster(tmp_path) as (alive, dead), closing(RedisKeyStore(alive.url, name)) as keys:
        assert [granted(key) for key in "abcdef"] == [True] * 6
        on_alive = alive.client.dbsize()
        assert 0 < on_alive < 6
        alive.client.flushall()
        alive.client.script_flush()
        dead.kill()
        assert [granted(key) for key in "abcdef"].count(True) == on_alive
