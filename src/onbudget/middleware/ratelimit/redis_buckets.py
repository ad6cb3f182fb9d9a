"""Token buckets in Redis, with the machine's shared table as a fallback.

One thread sends all waiting checks in one script. Every answer is copied to the table. So when
Redis is late, the table continues from the fleet's state and does not allow a new burst. Requests
that the table admits meanwhile are charged to Redis afterwards.
"""

import asyncio
import json
import queue
import threading
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import NamedTuple

from onbudget.middleware.ratelimit.shared_buckets import Bucket, SharedBuckets
from onbudget.middleware.storage.errors import Outage, StoreError
from onbudget.middleware.storage.redis_connection import NOW, RedisConnection

VERSION = 1
ANSWER_TIMEOUT = 0.008
"""How long a request waits for Redis, in addition to twice the quickest round trip."""
_CONNECT_WAIT = 0.25
_RETRY_AFTER = 0.25
_BATCH = 256

# The rule is `Bucket.wait`. A value holds a debt and a time, which keeps small debts exact.
_TAKE = f"""{NOW}
local buckets, checks = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local debts, changed, waits = {{}}, {{}}, {{}}
for i, key in ipairs(KEYS) do
  local debt, since = string.match(redis.call('GET', key) or '0 0', '(%S+) (%S+)')
  debts[i] = math.max(debt - math.max(now - since, 0), 0)
end
for n, check in ipairs(checks) do
  local wait = 0
  for _, i in ipairs(check.buckets) do
    wait = math.max(wait, debts[i] + buckets[i].cost - buckets[i].depth)
  end
  if check.admitted or wait <= 1e-6 then
    wait = 0
    for _, i in ipairs(check.buckets) do
      debts[i], changed[i] = math.min(debts[i] + buckets[i].cost, buckets[i].depth + 1), true
    end
  end
  waits[n] = wait
end
for i in pairs(changed) do
  redis.call('SET', KEYS[i], string.format('%.17g %.6f', debts[i], now),
    'PX', string.format('%d', math.min(debts[i] * 1000 + 1000, 1e13)))
end
return cjson.encode({{waits, debts}})
"""
_PROBE = Bucket.of("probe", 1e6, 1)


class _Check(NamedTuple):
    buckets: Sequence[Bucket]
    answer: asyncio.Future[float | None] | None
    """`None` for a request that is already admitted, and only needs to be charged."""


class RedisBuckets:
    def __init__(self, url: str, name: str, local: SharedBuckets) -> None:
        """Blocks for a moment, so that the first request finds a connection."""
        self._redis, self._local = RedisConnection(url, name), local
        self._outage = Outage("Each machine keeps its own rate limits")
        self._checks: queue.SimpleQueue[_Check | None] = queue.SimpleQueue()
        self._up = self._late = False
        self._first_try_ended = threading.Event()
        self._closed = threading.Event()
        self._round_trip = _CONNECT_WAIT
        threading.Thread(target=self._work, name="onbudget-limits", daemon=True).start()
        self._first_try_ended.wait(_CONNECT_WAIT)

    def take(self, buckets: Sequence[Bucket]) -> float | Awaitable[float]:
        if not self._up:
            return self._local.take(buckets)
        if not self._late:
            return self._ask(buckets)
        if not (wait := self._local.take(buckets)):
            self._checks.put(_Check(buckets, None))
        return wait

    def close(self) -> None:
        self._closed.set()
        self._checks.put(None)
        self._local.close()

    async def _ask(self, buckets: Sequence[Bucket]) -> float:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[float | None] = loop.create_future()
        self._checks.put(_Check(buckets, answer))
        timer = loop.call_later(ANSWER_TIMEOUT + 2 * self._round_trip, _answer, answer, None)
        try:
            wait = await answer
        finally:
            timer.cancel()
        if wait is not None:
            return wait
        self._late = True
        self._checks.put(_Check([_PROBE], None))  # Its answer will reset `_late`.
        return self._local.take(buckets)

    def _work(self) -> None:
        while not self._closed.is_set():
            batch = self._waiting(block=self._up)
            try:
                if not self._up:
                    # What was admitted in an outage is not charged: its tokens have come back.
                    for _ in range(2):  # The first one connects. The second times a round trip.
                        self._send([_Check([_PROBE], None)])
                    self._outage.end()
                    self._up = True
                elif batch:
                    self._send(batch)
            except StoreError as error:
                self._up = False
                self._outage.begin(error)
            self._first_try_ended.set()
            if not self._up:
                self._closed.wait(_RETRY_AFTER)
        self._redis.close()

    def _waiting(self, block: bool) -> list[_Check]:
        """Wait for a batch of checks. With `block=False`, take all that are in the queue."""
        batch: list[_Check] = []
        with suppress(queue.Empty):
            while (len(batch) < _BATCH or not block) and (
                check := self._checks.get(block and not batch)
            ):
                batch.append(check)
        return batch

    def _send(self, batch: Sequence[_Check]) -> None:
        indexes: dict[Bucket, int] = {}
        checks = []
        for buckets, answer in batch:
            numbers = [indexes.setdefault(bucket, len(indexes) + 1) for bucket in buckets]
            checks.append({"buckets": numbers, "admitted": answer is None})
        # The braces put all of an app's buckets in one hash slot.
        keys = [f"onbudget:{{{self._redis.name}}}:limit:{VERSION}:{b.tag:x}" for b in indexes]
        sizes = [{"cost": bucket.cost, "depth": bucket.depth} for bucket in indexes]
        began = time.monotonic()
        reply = self._redis.run(_TAKE, keys, json.dumps(sizes), json.dumps(checks))
        waits, debts = json.loads(reply)
        self._round_trip = min(self._round_trip, time.monotonic() - began)
        self._local.set_debts(list(zip(indexes, debts, strict=True)))
        self._late = False
        for check, wait in zip(batch, waits, strict=True):
            if check.answer is not None:
                with suppress(RuntimeError):  # Its loop has closed.
                    check.answer.get_loop().call_soon_threadsafe(_answer, check.answer, float(wait))


def _answer(answer: asyncio.Future[float | None], wait: float | None) -> None:
    if not answer.done():
        answer.set_result(wait)
