"""Stay below Redis's `maxmemory`, where it evicts keys.

Redis's network buffers count towards that limit, and they fill before a script can check it. So a
large response is sent in pieces. They are so small that hundreds at once take little room.

To make room, responses are dropped in the order of a list. The records are spread over a cluster
and the list is not, so one script cannot change both. Entries are therefore added in batches. If a
crash loses an entry, its response simply stays until the record expires.
"""

import threading
from contextlib import suppress

from onbudget.middleware.idempotency.stores import bodies
from onbudget.middleware.storage.errors import StoreError
from onbudget.middleware.storage.redis_connection import NOW, RedisConnection

SMALLEST_PIECE = 16 * 1024
"""Redis reads this much at a time anyway."""
_PIECE_SHARE = 1 / 4096
_LARGEST_PIECE = 2**29
# The parts of `maxmemory` that may be used. The rest is for running writes and for other clients.
_SHARE_IF_EVICTING, _SHARE_OTHERWISE = 0.8, 0.95
_UPLOAD_LIFETIME = 10
_LIST_VERSION = 1
_BATCH_BYTES = 64 * 1024
_SPARE = 32 * 1024
"""This much more than the missing bytes is freed, since other writes take room meanwhile."""

# The scripts check the memory themselves. That costs no round trip, and asks the record's node.
MEMORY = f"""
-- A full Redis accepts a script's writes only if the first one is a removal.
local function write_even_if_full() redis.call('HDEL', KEYS[1], '') end
-- The bytes that are free (nil if Redis does not say), and the size of a piece.
local function memory()
  local info = redis.pcall('INFO', 'memory')
  local function field(name)
    local _, last = string.find(info, '\\n' .. name .. ':', 1, true)
    return last and string.match(info, '[%w-]+', last)
  end
  local most = type(info) == 'string' and tonumber(field('maxmemory'))
  if not most then return nil, {_LARGEST_PIECE} end
  if most == 0 then return math.huge, {_LARGEST_PIECE} end
  local used = field('used_memory') - (field('mem_not_counted_for_evict') or 0)
  local evicts = field('maxmemory_policy') ~= 'noeviction'
  local share = evicts and {_SHARE_IF_EVICTING} or {_SHARE_OTHERWISE}
  return math.floor(most * share - used),
    math.max(math.floor(most * {_PIECE_SHARE}), {SMALLEST_PIECE})
end
"""
# Returns the size of a piece, or minus the missing bytes. A response of one piece needs no upload.
RESERVE = f"""{MEMORY}
local size, free, piece = tonumber(ARGV[1]), memory()
if free and free < size then return free - size end
if piece < size then
  redis.call('SETRANGE', KEYS[1], size - 1, ' ')
  redis.call('EXPIRE', KEYS[1], {_UPLOAD_LIFETIME})
end
return piece
"""
_WRITE = f"""
if redis.call('EXPIRE', KEYS[1], {_UPLOAD_LIFETIME}) == 0 then return end
return redis.call('SETRANGE', KEYS[1], ARGV[1], ARGV[2])
"""
_READ = """
local holder, response = unpack(redis.call('HMGET', KEYS[1], 'token', 'response'))
if holder == ARGV[1] and response and #response == tonumber(ARGV[2]) then
  return string.sub(response, ARGV[3] + 1, ARGV[3] + ARGV[4])
end
"""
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


def upload(redis: RedisConnection, key: str, response: bytes, piece: int) -> None:
    for start in range(0, len(response), piece):
        if not redis.run(_WRITE, [key], start, response[start : start + piece]):
            raise StoreError(f"{redis.place} has lost a part of a response")


def download(
    redis: RedisConnection, record: str, first: bytes, size: int, holder: bytes
) -> bytes | None:
    """The response that begins with the piece `first`. `None` if it is removed meanwhile."""
    pieces = [first]
    for start in range(len(first), size, len(first)):
        if not (piece := redis.run(_READ, [record], holder, size, start, len(first))):
            return None
        pieces.append(piece)
    return b"".join(pieces)


class RedisBodies:
    def __init__(self, redis: RedisConnection, limit: int, lifetime_ms: int) -> None:
        self._redis, self._limit, self._lifetime_ms = redis, limit, lifetime_ms
        prefix = f"onbudget:{{{redis.name}}}:bodies:{_LIST_VERSION}"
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
