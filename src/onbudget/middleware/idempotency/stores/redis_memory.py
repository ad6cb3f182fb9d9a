"""Stay below Redis's `maxmemory`, where it evicts keys.

Redis's network buffers count towards that limit, and they fill before a script can check it. So a
large response is sent in pieces. They are so small that hundreds at once take little room.
"""

from onbudget.middleware.storage.errors import StoreError
from onbudget.middleware.storage.redis_connection import RedisConnection

SMALLEST_PIECE = 16 * 1024
"""Redis reads this much at a time anyway."""
_PIECE_SHARE = 1 / 4096
_LARGEST_PIECE = 2**29
# The parts of `maxmemory` that may be used. The rest is for running writes and for other clients.
_SHARE_IF_EVICTING, _SHARE_OTHERWISE = 0.8, 0.95
_UPLOAD_LIFETIME = 10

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
_RESERVE = f"""{MEMORY}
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


def reserve(redis: RedisConnection, key: str, size: int) -> int:
    """Reserve room for an upload. Return the size of a piece, or minus the missing bytes.

    If the response fits in one piece, nothing is reserved and it needs no upload.
    """
    return int(redis.run(_RESERVE, [key], size))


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
