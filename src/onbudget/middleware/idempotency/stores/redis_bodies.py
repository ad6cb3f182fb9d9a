"""A list of the responses in Redis that can be dropped, in the order for dropping them.

The records are spread over a cluster and the list is not, so one script cannot change both.
Entries are therefore added in batches. If a crash loses an entry, its response simply stays until
the record expires.
"""

import threading
from contextlib import suppress

from onbudget.middleware.idempotency.stores import bodies
from onbudget.middleware.storage.errors import StoreError
from onbudget.middleware.storage.redis_connection import NOW, RedisConnection

VERSION = 1
_BATCH_BYTES = 64 * 1024
_SPARE = 32 * 1024
"""This much more than the missing bytes is freed, since other writes take room meanwhile."""

# An entry is "SIZE STATUS RECORD", and its score is the time at which it expires.
_UPDATE = f"""{NOW}
local sizes, errors, others = unpack(KEYS)
local limit, lifetime, missing = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local function size(list) return tonumber(redis.call('HGET', sizes, list) or 0) end
local function pop(list)
  local entry = redis.call('ZPOPMIN', list)[1]
  if not entry then redis.call('HDEL', sizes, list) return end
  redis.call('HINCRBY', sizes, list, '-' .. string.match(entry, '%d+'))
  return entry
end
-- A full Redis accepts a script's writes only if the first one is a removal.
redis.call('HDEL', sizes, '')
for i = 4, #ARGV, 2 do
  local list, entry = ARGV[i] == 'error' and errors or others, ARGV[i + 1]
  if redis.call('ZADD', list, now + lifetime / 1000, entry) == 1 then
    redis.call('HINCRBY', sizes, list, string.match(entry, '%d+'))
  end
end
for _, list in ipairs({{errors, others}}) do
  for _ = 1, math.min(redis.call('ZCOUNT', list, 0, now), 256) do pop(list) end
end
-- If dropping them all would not be enough, drop none. Other clients may soon free their data.
local wanted = missing > 0 and missing <= size(errors) + size(others) and missing + {_SPARE} or 0
local dropped, freed = {{}}, 0
while #dropped < {bodies.BATCH} + (#ARGV - 3) / 2 do
  local full = freed < wanted or size(errors) + size(others) > limit
  local entry = (full or size(errors) > limit * {bodies.ERROR_SHARE}) and pop(errors)
    or full and pop(others)
  if not entry then break end
  table.insert(dropped, entry)
  freed = freed + string.match(entry, '%d+')
end
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, lifetime) end
return dropped
"""
_DROP = """
if redis.call('HSTRLEN', KEYS[1], 'response') == tonumber(ARGV[1]) then
  redis.call('HDEL', KEYS[1], 'response')
  redis.call('HSET', KEYS[1], 'response', ARGV[2])
end
"""


class RedisBodies:
    def __init__(self, redis: RedisConnection, limit: int, lifetime_ms: int) -> None:
        self._redis, self._limit, self._lifetime_ms = redis, limit, lifetime_ms
        prefix = f"onbudget:{{{redis.name}}}:bodies:{VERSION}"
        self._keys = [f"{prefix}:{part}" for part in ("sizes", "errors", "others")]
        self._lock = threading.Lock()
        self._unlisted: list[str] = []
        self._unlisted_bytes = 0

    def add(self, record: str, status: int, size: int) -> None:
        """Note a stored response, and drop others if they are now over the limit."""
        if size <= bodies.SMALL:
            return
        kind = "error" if bodies.is_large_error(status, size) else "other"
        with self._lock:
            self._unlisted += kind, f"{size} {status} {record}"
            self._unlisted_bytes += size
        if self._unlisted_bytes >= min(_BATCH_BYTES, self._limit / 64):
            self.flush()

    def flush(self) -> None:
        if self._unlisted:
            with suppress(StoreError):  # The responses themselves are stored.
                self.make_room(missing=0)

    def make_room(self, missing: int) -> bool:
        """Drop up to one batch to free `missing` bytes. Return whether any was dropped."""
        with self._lock:
            entries, self._unlisted, self._unlisted_bytes = self._unlisted, [], 0
        arguments = (self._limit, self._lifetime_ms, missing)
        dropped = self._redis.run(_UPDATE, self._keys, *arguments, *entries)
        for entry in dropped:
            size, status, record = entry.decode().split()
            self._redis.run(_DROP, [record], size, bodies.dropped(int(status)))
        return bool(dropped)
