"""Settings: their types, the TOML file, the environment, and `onbudget check`."""

from onbudget.config.loading import DependencySettings
from onbudget.config.settings import RouteSettings, ServerSettings

__all__ = ["DependencySettings", "RouteSettings", "ServerSettings"]
