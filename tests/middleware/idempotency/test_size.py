"""Stores that reach their limit. What all of them do is in `test_contract.py`."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from onbudget.middleware.idempotency.stores import redis_memory
from onbudget.middleware.idempotency.stores.protocol import Response
from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeyStore
from onbudget.middleware.storage.errors import StoreFull
from tests.middleware.calls import Handler, call
from tests.middleware.idempotency.test_broken_stores import execute, logged
from tests.middleware.idempotency.test_contract import CREATED, has_body, keep, new_claim, timed

LIMIT = 128 * 1024


def fill(store, size):
    """Return the keys that were stored before the first refusal."""
    stored = []
    with pytest.raises(StoreFull):
        for key in map(str, range(5000)):
            keep(store, key, size=size)
            stored.append(key)
    return stored


def test_sqlite_refuses_new_keys_only_when_no_response_is_left_to_drop(tmp_path):
    with closing(SqliteKeyStore(tmp_path, limit=LIMIT)) as store:
        store.acquire(running := new_claim("running"))
        stored = fill(store, size=700)
        assert len(stored) > 250
        assert not any(has_body(store, key) for key in stored)
        store.finish(running, CREATED)
        assert store.acquire(new_claim("running")).response == CREATED

        execute(tmp_path / FILE, "UPDATE records SET expires = 0")
        for key in "abcdefgh":  # Each refusal also removes expired keys.
            with suppress(StoreFull):
                store.acquire(new_claim(key))
        keep(store, "later", size=10)
    assert (tmp_path / FILE).stat().st_size < LIMIT + 32 * 1024


def test_sqlite_refuses_no_key_while_it_shrinks_to_a_lower_limit(tmp_path):
    with closing(SqliteKeyStore(tmp_path)) as store:
        for n in range(100):
            keep(store, f"old {n}")
    with closing(SqliteKeyStore(tmp_path, limit=LIMIT)) as store:
        for n in range(8):
            keep(store, str(n))
        assert has_body(store, "7")
        assert not has_body(store, "old 99")


async def test_a_dropped_response_gets_410_and_a_full_store_503(guard, tmp_path, caplog):
    handler = Handler(500, body=bytes(20_000))
    app = guard(handler, name="a", store_dir=str(tmp_path), max_store_size=48 * 1024)
    assert (await call(app, key="first")).body == handler.body
    for n in range(500):
        if (await call(app, key=str(n))).status == 503:
            break
    assert (await call(app, key="another")).problem == (503, "store_unavailable")
    assert (await call(app, key="first")).problem == (410, "response_not_kept")
    assert handler.runs == n + 1
    [line] = logged(caplog)
    assert "max_store_size" in line


def limit_memory(server, policy, free):
    """Make `free` bytes the room that is left under 80% of `maxmemory`."""
    used = server.client.info("memory")["used_memory"]
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", int((used + free) / 0.8))


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "noeviction"])
def test_redis_drops_responses_then_refuses_new_keys_and_evicts_none(plain_redis, policy):
    with closing(timed(RedisKeyStore, lease=60)(plain_redis.url, "a")) as store:
        store.acquire(running := new_claim("running"))
        limit_memory(plain_redis, policy, free=2**20)
        for n in range(150):
            keep(store, str(n))
        assert has_body(store, "149")
        assert not has_body(store, "0")

        with pytest.raises(StoreFull):
            for n in range(1000):
                plain_redis.client.set(f"other {n}", bytes(20_000))
                keep(store, f"small {n}", size=10)
        assert sum(has_body(store, str(n)) for n in range(150)) <= 2
        store.finish(running, CREATED)
        assert store.acquire(new_claim("running")).response == CREATED
        assert plain_redis.client.info("stats")["evicted_keys"] == 0
        assert all(plain_redis.client.pttl(key) > 0 for key in plain_redis.client.keys("onb*"))

        plain_redis.client.delete(*plain_redis.client.keys("other *"))
        keep(store, "later")


@pytest.mark.parametrize("on_redis", [False, True])
def test_small_responses_go_for_a_large_one_only_if_that_is_enough(request, tmp_path, on_redis):
    server = request.getfixturevalue("plain_redis") if on_redis else None
    with closing(
        RedisKeyStore(server.url, "a") if server else SqliteKeyStore(tmp_path, limit=2**19)
    ) as store:
        for n in range(220):
            keep(store, str(n), size=1500)
        if server:
            limit_memory(server, "volatile-lru", free=50_000)
        keep(store, "too large", size=450_000 + 50_000 * (not on_redis))
        assert [has_body(store, key) for key in ("too large", "30")] == [False, True]
        keep(store, "large", size=250_000)
        assert [has_body(store, key) for key in ("large", "30", "219")] == [True, False, True]


def test_redis_keeps_its_responses_while_others_fill_it(plain_redis):
    with closing(RedisKeyStore(plain_redis.url, "a")) as store:
        keep(store, "kept")
        plain_redis.client.setrange("other", 2**22, "x")
        limit_memory(plain_redis, "volatile-lru", free=-200_000)
        with pytest.raises(StoreFull):
            store.acquire(new_claim())
        assert has_body(store, "kept")


def test_large_responses_travel_to_and_from_a_small_redis_in_pieces(plain_redis):
    response = Response(200, [], random.Random(1).randbytes(600_000))
    claims = [new_claim(str(n)) for n in range(8)]
    with closing(RedisKeyStore(plain_redis.url, "a")) as store, ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(store.acquire, claims))
        limit_memory(plain_redis, "volatile-lru", free=2**21)
        list(pool.map(lambda claim: store.finish(claim, response), claims))
        bodies = {record.response.body for record in pool.map(store.acquire, claims)}
        assert bodies == {response.body, None}
        [kept, *_] = (claim for claim in claims if has_body(store, claim.key))
        assert all(record.response == response for record in pool.map(store.acquire, [kept] * 8))
    assert plain_redis.client.info("stats")["evicted_keys"] == 0
    assert not plain_redis.client.keys("*:upload:*")


def test_a_response_that_is_withdrawn_between_its_pieces_is_not_replayed(plain_redis, monkeypatch):
    def withdraw_first(*arguments, download=redis_memory.download):
        store.finish(claim, None)
        return download(*arguments)

    with closing(RedisKeyStore(plain_redis.url, "a")) as store:
        limit_memory(plain_redis, "volatile-lru", free=2**21)
        store.acquire(claim := new_claim())
        store.finish(claim, Response(200, [], bytes(50_000)))
        monkeypatch.setattr(redis_memory, "download", withdraw_first)
        assert store.acquire(new_claim()).state == "unknown"


def test_on_a_cluster_only_the_full_node_refuses(redis_cluster, name):
    full, outcomes = redis_cluster[1], set()
    with closing(RedisKeyStore(redis_cluster[0].url, name)) as store:
        limit_memory(full, "volatile-lru", free=-200_000)
        try:
            for key in map(str, range(12)):
                try:
                    outcomes.add(store.acquire(new_claim(key)))
                except StoreFull:
                    outcomes.add("refused")
        finally:
            full.client.config_set("maxmemory", 0)
    assert outcomes == {None, "refused"}
    assert not full.client.keys(f"onbudget:{name}:key:*")


def test_redis_that_forbids_info_works_and_says_what_it_cannot_check(plain_redis, caplog):
    rules = ("on", ">secret", "~*", "+@all", "-info", "-config", "-cluster")
    plain_redis.client.execute_command("ACL", "SETUSER", "app", *rules)
    with closing(RedisKeyStore(plain_redis.url.replace("//", "//app:secret@"), "a")) as store:
        keep(store, "done", size=10)
        store.acquire(running := new_claim("running"))
        store.acquire(refused := new_claim("refused"))
        [line] = logged(caplog)
        assert "INFO" in line

        plain_redis.client.config_set("maxmemory", 1000)
        with pytest.raises(StoreFull):
            store.acquire(new_claim("new"))
        store.renew(running)
        store.finish(running, Response(200, [], b"made"))
        store.release(refused)
        store.release(new_claim("never claimed"))
        assert has_body(store, "running")
        assert has_body(store, "done")
