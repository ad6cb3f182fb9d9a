"""httpx2, sync and async."""

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web import transports


def install(patches: Patches) -> None:
    transports.install(patches, "httpx2", "httpcore2")
