"""What the supervisor gives to each worker: the settings, the time limits and the sockets."""

import socket
import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from onbudget.config.settings import RouteSettings, ServerSettings
from onbudget.errors import ConfigError
from onbudget.serve.connection_queue import ConnectionQueue
from onbudget.telemetry.logs import logger

CLEANUP_TIME = 1.0
"""The time that cancelled requests get to clean up. Threads then get the same time to end."""
RETIRE_TIMEOUT = 300.0
"""How long a replaced worker may keep running requests. Their budgets usually end them sooner."""
_MIN_LIFESPAN_TIMEOUT = 5.0


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that a worker needs."""

    target: str
    factory: bool
    app_dir: str
    root_path: str
    certfile: str | None
    keyfile: str | None
    log_level: str | None
    log_config: str | None
    threads: int | None
    backlog: int
    max_requests: int
    max_requests_jitter: int
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The content of the files above, as it was when the supervisor accepted them."""

    def with_files(self) -> Self:
        """Read the files. This reports a bad certificate once, before the app starts."""
        if self.certfile is not None:
            _tls_context(self.certfile, self.keyfile)
        files = {}
        for flag, path in (
            ("--ssl-certfile", self.certfile),
            ("--ssl-keyfile", self.keyfile),
            ("--log-config", self.log_config),
        ):
            try:
                if path is not None:
                    files[path] = Path(path).read_bytes()
            except OSError as error:
                raise ConfigError(f"Cannot use {path} as {flag}: {error.strerror}.") from None
        return replace(self, files=files)

    def tls(self) -> ssl.SSLContext | None:
        """Read the files again, in case the certificate was renewed. If that fails, use `files`."""
        if self.certfile is None:
            return None
        try:
            return _tls_context(self.certfile, self.keyfile)
        except ConfigError as error:
            logger.warning("Using the certificate that was read before. %s", error)
        with tempfile.NamedTemporaryFile() as copy:  # The ssl module reads only files.
            copy.write(b"\n".join(self.files[f] for f in (self.keyfile, self.certfile) if f))
            copy.flush()
            return _tls_context(copy.name, None)


def _tls_context(certfile: str, keyfile: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile)
    except OSError as error:
        raise ConfigError(
            f"Cannot use {certfile} for TLS: {error.strerror}. "
            "--ssl-certfile and --ssl-keyfile take a certificate and its key, in PEM."
        ) from None
    return context


@dataclass(frozen=True, kw_only=True, eq=False)
class ServeConfig:
    """The flags, and the settings that were in the files at one moment."""

    options: Options
    server: ServerSettings
    routes: Mapping[str, RouteSettings]
    workers: int
    forwarded_allow_ips: tuple[str, ...] | None  # If set, it is `server.trusted_proxies` too.
    environment: Mapping[str, str] = field(repr=False)  # The variables that `--env-file` adds.

    @property
    def lifespan_timeout(self) -> float:
        return max(self.server.shutdown_grace, _MIN_LIFESPAN_TIMEOUT)

    @property
    def stop_timeout(self) -> float:
        """The time for all the steps of a stop together."""
        server = self.server
        return server.drain_delay + server.shutdown_grace + self.lifespan_timeout + 2 * CLEANUP_TIME


class Sockets(NamedTuple):
    """The sockets that the supervisor keeps open from one worker to the next."""

    listening: socket.socket
    queue: ConnectionQueue | None

    def all(self) -> list[socket.socket]:
        return [self.listening, *(self.queue or ())]

    def close(self) -> None:
        for sock in self.all():
            sock.close()
