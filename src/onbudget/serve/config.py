"""What `onbudget serve` runs, and the time that a worker has to stop."""

import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from onbudget.config.settings import RouteSettings, ServerSettings
from onbudget.errors import ConfigError
from onbudget.telemetry.logs import logger

CLEAN_UP = 1.0
"""How long cancelled requests get for their clean-up, and then threads to end."""
RETIRE_LIMIT = 300.0
"""How long a replaced worker may go on with its requests. Their budgets usually end them sooner."""
_LEAST_FOR_LIFESPAN = 5.0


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
    max_requests: int | None
    max_requests_jitter: int
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """What the files above held when the supervisor accepted them."""

    def with_files(self) -> Self:
        """A bad certificate is reported here: once, and before the app starts."""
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
        """From the files if they are good, since the certificate may have been renewed."""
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
class Service:
    """The flags, and one reading of the files. It is sent to each worker."""

    options: Options
    server: ServerSettings
    routes: Mapping[str, RouteSettings]
    workers: int
    forwarded_allow_ips: tuple[str, ...] | None
    """From the flag or its variable. It has also replaced `server.trusted_proxies`."""
    environment: Mapping[str, str] = field(repr=False)
    """The variables that `--env-file` adds."""

    @property
    def lifespan_limit(self) -> float:
        """The time for the app's lifespan to end."""
        return max(self.server.shutdown_grace, _LEAST_FOR_LIFESPAN)

    @property
    def stop_limit(self) -> float:
        """The time for all the steps of a stop together."""
        server = self.server
        return server.drain_delay + server.shutdown_grace + self.lifespan_limit + 2 * CLEAN_UP
