"""Run scripts on one Redis or Valkey server, or on a cluster of them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException
from redis.retry import Retry

from onbudget.core.errors import ConfigError
from onbudget.stores.protocol import StoreError

TIMEOUT = 1.0
# Seconds by Redis's clock, the only one that all machines share.
NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.hostname and (parts.path.strip("/") or "0").isdigit()
        redis.ConnectionPool.from_url(url).make_connection()
    except (ValueError, TypeError, redis.RedisError):
        valid = False
    if not valid:
        # Neither the URL nor the error is repeated, since they may hold a password.
        raise ConfigError(
            'store is not a valid Redis URL. Write it as "redis://USER:PASSWORD@HOST:PORT/DB", '
            "with any special character of the password percent-encoded."
        )


class Link:
    """Blocks, so it is used from threads. There no command can be cancelled half way."""

    def __init__(self, url: str, name: str) -> None:
        self._url = url
        self._place = "Redis at " + urlsplit(url).netloc.rpartition("@")[2]
        self.name = quote(name, safe="")
        """The app's name, free of what has a meaning in a key or a pattern."""
        self._client: Any = None

    def run(self, script: str, keys: Sequence[str], *arguments: bytes | str | float) -> Any:
        digest = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        with self.connected() as client:
            try:
                return client.evalsha(digest, len(keys), *keys, *arguments)
            except NoScriptError:
                return client.eval(script, len(keys), *keys, *arguments)

    @contextmanager
    def connected(self) -> Iterator[Any]:
        try:
            self._client = self._client or self._connect()
            yield self._client
        except (redis.RedisError, RedisClusterException, OSError, msgspec.DecodeError) as error:
            raise StoreError(f"{self._place}: {error}") from error

    def close(self) -> None:
        if self._client is not None:
            with suppress(redis.RedisError, OSError):
                self._client.close()

    def _connect(self) -> Any:
        options: dict[str, Any] = {
            "socket_timeout": TIMEOUT,
            "socket_connect_timeout": TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
        }
        single: Any = redis.Redis.from_url(self._url, **options)
        try:
            hello = single.execute_command("HELLO")
        except BaseException:
            single.close()
            raise
        if b"cluster" not in (hello.values() if isinstance(hello, dict) else hello):
            return single
        single.close()
        return redis.RedisCluster.from_url(self._url, require_full_coverage=False, **options)
