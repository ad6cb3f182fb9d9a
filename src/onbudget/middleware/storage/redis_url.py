"""Read the `store` setting."""

from onbudget.config.settings import RequestSettings
from onbudget.errors import ConfigError


def redis_url(settings: RequestSettings) -> str | None:
    """The URL of the Redis store, or `None` for the embedded store."""
    if settings.store in (None, "embedded"):
        return None
    if not settings.store.startswith(("redis://", "rediss://")):
        # The message does not repeat the value, since that may hold a password.
        raise ConfigError('store must be "embedded", or a URL such as "redis://127.0.0.1:6379".')
    if settings.name is None:
        raise ConfigError(
            'A Redis store needs a name, such as name = "orders". Apps with the same name share '
            "their limits and keys."
        )
    try:
        from onbudget.middleware.storage.redis_connection import check_url
    except ModuleNotFoundError:
        raise ConfigError("A Redis store needs: pip install 'onbudget[redis]'") from None
    check_url(settings.store)
    return settings.store
