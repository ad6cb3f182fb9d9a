"""Name a request's route, for metrics and logs."""

from collections.abc import Mapping
from typing import Any


def route_template(scope: Mapping[str, Any], listed: str | None) -> str | None:
    """Such as "/orders/{id}", from the framework or else from the key that is `listed` under
    `[routes]`. Never the raw path."""
    template = getattr(scope.get("route"), "path", None) or scope.get("path_template")
    return template or (listed and listed.rpartition(" ")[2])
