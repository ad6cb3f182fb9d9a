"""Idempotency records in Redis, one hash each, for a fleet.

Nothing tells one machine that a process on another has died. So a claim is a lease, which its
holder renews.
"""

import hashlib
from typing import Any

from msgspec.msgpack import decode, encode

from onbudget.stores.protocol import KEY_LIFETIME, Claim, Record, Response
from onbudget.stores.redis_link import NOW, Link

VERSION = 1
LEASE = 5.0

_PRELUDE = f"""{NOW}
local record, void = KEYS[1], KEYS[2]
local token, fingerprint, claim, lease, lifetime, extra = unpack(ARGV)
local version, holder, held_for, lapses, doubted, response = unpack(redis.call('HMGET', record,
  'version', 'token', 'fingerprint', 'lapses', 'doubted', 'response'))
if version and version ~= '{VERSION}' then
  if extra == 'release' then return end
  return redis.error_reply('ERR a record has format version ' .. version ..
    ', and this onbudget reads {VERSION}. Upgrade onbudget')
end
local ours = holder == token and not response
local function hold(lapses)
  redis.call('HSET', record, 'version', {VERSION}, 'token', token, 'fingerprint', fingerprint,
    'claim', claim, 'lapses', lapses, 'doubted', 0)
  redis.call('PEXPIRE', record, lifetime)
end
"""
_CLAIM = f"""{_PRELUDE}
if redis.call('EXISTS', void) == 1 then return {{'running', fingerprint}} end
if response then return {{'done', held_for, response}} end
if holder and not ours then
  if tonumber(lapses) > now then return {{'running', held_for}} end
  local died = lapses ~= '0' and held_for == fingerprint
  if not (died and extra == 'rerun') then return {{'unknown', held_for}} end
  -- It may be Redis that was away. Before a write runs again, its holder gets a last chance.
  if doubted == '0' then
    redis.call('HSET', record, 'lapses', now + lease / 2, 'doubted', 1)
    return {{'running', held_for}}
  end
end
hold(now + lease)
return {{}}
"""
_RENEW = f"{_PRELUDE} if ours and lapses ~= '0' then hold(now + lease) end"
# With no holder, Redis has lost the claim in a restart. The outcome is worth keeping even so.
_FINISH = f"""{_PRELUDE}
if holder == token and response and extra == '' then
  -- The mark stops a copy of the response that timed out and is still on its way.
  redis.call('HDEL', record, 'response')
  redis.call('HSET', record, 'withdrawn', token)
elseif (ours or not holder) and redis.call('HGET', record, 'withdrawn') ~= token then
  hold(0)
  if extra ~= '' then redis.call('HSET', record, 'response', extra) end
end
"""
# A claim that timed out may still be on its way, and must not take the key after its release.
_RELEASE = f"""{_PRELUDE}
if ours then redis.call('DEL', record) else redis.call('SET', void, 1, 'EX', 900) end
"""
_UNKNOWN = f"""{NOW}
local lapses, claim = unpack(redis.call('HMGET', KEYS[1], 'lapses', 'claim'))
if lapses and tonumber(lapses) <= now and redis.call('HEXISTS', KEYS[1], 'response') == 0 then
  return claim
end
"""


class RedisKeys:
    threads = 8

    def __init__(
        self, url: str, name: str, lifetime: float = KEY_LIFETIME, lease: float = LEASE
    ) -> None:
        self._link = Link(url, name)
        self._prefix = f"onbudget:{self._link.name}"
        self._times = (lease, round(lifetime * 1000))

    def claim(self, claim: Claim) -> Record | None:
        with self._link.connected():
            if not (found := self._run(_CLAIM, claim, "rerun" if claim.rerun else "")):
                return None
            response = decode(found[2], type=Response) if found[2:] else None
            return Record(found[0].decode(), found[1], response)

    def renew(self, claim: Claim) -> None:
        self._run(_RENEW, claim)

    def finish(self, claim: Claim, response: Response | None) -> None:
        self._run(_FINISH, claim, encode(response) if response else "")

    def release(self, claim: Claim) -> None:
        self._run(_RELEASE, claim, "release")

    def unknown(self) -> list[Claim]:
        with self._link.connected() as client:
            records = set(client.scan_iter(f"{self._prefix}:key:*", count=1000))
            found = (self._link.run(_UNKNOWN, [record]) for record in records)
            return [decode(claim, type=Claim) for claim in found if claim]

    def close(self) -> None:
        self._link.close()

    def _run(self, script: str, claim: Claim, extra: bytes | str = "") -> Any:
        slot = "{" + hashlib.sha256(claim.id.encode()).hexdigest()[:32] + "}"
        keys = (f"{self._prefix}:key:{slot}", f"{self._prefix}:void:{slot}:{claim.token}")
        facts = (claim.token, claim.fingerprint, encode(claim))
        return self._link.run(script, keys, *facts, *self._times, extra)
