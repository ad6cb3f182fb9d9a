"""What `onbudget serve` runs, and the time that a worker has to stop."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from onbudget.core.errors import ConfigError
from onbudget.core.settings import RouteSettings, ServerSettings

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

    def tls(self) -> ssl.SSLContext | None:
        if self.certfile is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certfile, self.keyfile)
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.certfile} for TLS: {error.strerror}. "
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
