"""Read the settings that the supervisor gives to each worker, and derive its time limits."""

import io
import os
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from onbudget.config.loading import DEFAULT_FILE, load_if_present
from onbudget.config.settings import RouteSettings, ServerSettings
from onbudget.errors import ConfigError
from onbudget.serve import MAX_WORKERS
from onbudget.telemetry.logs import logger

CLEANUP_TIME = 1.0
"""The time that cancelled requests get to clean up. Threads then get the same time to end."""
RETIRE_TIMEOUT = 300.0
"""How long a replaced worker may keep running requests. Their budgets usually end them sooner."""
_MIN_LIFESPAN_TIMEOUT = 5.0


@dataclass
class Options:
    """The flags that the supervisor and the workers need. The names are those of the command."""

    app: str
    factory: bool
    app_dir: str
    config: str | None
    env_file: str | None
    log_level: str | None
    log_config: str | None
    backlog: int
    root_path: str
    forwarded_allow_ips: str | None
    ssl_certfile: str | None
    ssl_keyfile: str | None
    workers: int | None
    threads: int | None
    limit_max_requests: int
    limit_max_requests_jitter: int
    reload: bool


@dataclass(frozen=True, eq=False)
class ServeConfig:
    """The flags, and the settings that were in the files at one moment."""

    options: Options
    server: ServerSettings
    routes: Mapping[str, RouteSettings]
    workers: int
    forwarded_allow_ips: tuple[str, ...] | None  # If set, it is `server.trusted_proxies` too.
    environment: Mapping[str, str] = field(repr=False)  # The variables that `--env-file` adds.
    files: Mapping[str, bytes] = field(repr=False)  # The content of the TLS and logging files.

    @property
    def lifespan_timeout(self) -> float:
        return max(self.server.shutdown_grace, _MIN_LIFESPAN_TIMEOUT)

    @property
    def stop_timeout(self) -> float:
        """The time for all the steps of a stop together."""
        server = self.server
        return server.drain_delay + server.shutdown_grace + self.lifespan_timeout + 2 * CLEANUP_TIME

    def tls(self) -> ssl.SSLContext | None:
        """Read the files again, in case the certificate was renewed. If that fails, use `files`."""
        certfile, keyfile = self.options.ssl_certfile, self.options.ssl_keyfile
        if certfile is None:
            return None
        try:
            return _tls_context(certfile, keyfile)
        except ConfigError as error:
            logger.warning("Using the certificate that was read before. %s", error)
        with tempfile.NamedTemporaryFile() as copy:  # The ssl module reads only files.
            copy.write(b"\n".join(self.files[path] for path in (keyfile, certfile) if path))
            copy.flush()
            return _tls_context(copy.name, None)


def read_config(options: Options) -> ServeConfig:
    """Read the files, at the start and for each reload. A flag overrides a variable."""
    if options.config is None and os.path.exists(DEFAULT_FILE):
        options.config = DEFAULT_FILE  # If the file is deleted later, its limits must stay.
    if options.ssl_certfile is not None:  # Report a bad certificate once, before the app starts.
        _tls_context(options.ssl_certfile, options.ssl_keyfile)
    files = {}
    for flag, path in (
        ("--ssl-certfile", options.ssl_certfile),
        ("--ssl-keyfile", options.ssl_keyfile),
        ("--log-config", options.log_config),
    ):
        if path is not None:
            with as_config_error(f"Cannot use {path} as {flag}"):
                files[path] = Path(path).read_bytes()
    with _variables_from(options.env_file) as added:
        settings = load_if_present(None if options.config is None else Path(options.config))
        workers = 1 if options.reload else options.workers or _web_concurrency()
        source, allowed = "--forwarded-allow-ips", options.forwarded_allow_ips
        if allowed is None:
            allowed = os.environ.get(source := "FORWARDED_ALLOW_IPS")
    server, proxies = settings.server, None
    if allowed is not None:
        proxies = tuple(allowed.replace(",", " ").split())
        try:
            server = replace(server, trusted_proxies=proxies)
        except ConfigError as error:
            raise ConfigError(str(error).replace("trusted_proxies", source)) from None
    return ServeConfig(options, server, settings.routes, workers, proxies, added, files)


@contextmanager
def as_config_error(failure: str, advice: str = "") -> Iterator[None]:
    """Explain an error from a file or a socket that a flag names."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{failure}: {cause}. {advice}".strip()) from None


def _tls_context(certfile: str, keyfile: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    advice = "--ssl-certfile and --ssl-keyfile take a certificate and its key, in PEM."
    with as_config_error(f"Cannot use {certfile} for TLS", advice):
        context.load_cert_chain(certfile, keyfile)
    return context


def _web_concurrency() -> int:
    text = os.environ.get("WEB_CONCURRENCY", "").strip() or "1"
    if not (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS):
        raise ConfigError(f"WEB_CONCURRENCY = {text!r:.60} must be a number, 1 to {MAX_WORKERS}.")
    return int(text)


@contextmanager
def _variables_from(file: str | None) -> Iterator[dict[str, str]]:
    """Set the file's variables only inside this block, so that a reload can change them."""
    before = set(os.environ)
    try:
        if file is not None:
            from dotenv import load_dotenv

            with as_config_error(f"Cannot read --env-file {file}"):
                load_dotenv(stream=io.StringIO(Path(file).read_text(encoding="utf-8-sig")))
        yield {name: os.environ[name] for name in os.environ.keys() - before}
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
