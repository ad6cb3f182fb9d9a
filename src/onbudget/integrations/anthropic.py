"""The anthropic package. It waits in httpx or httpx2."""

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web.stainless import Sdk


def install(patches: Patches) -> None:
    Sdk("anthropic").install(patches)
