"""anyio: the wait for a capacity limiter, such as that of Starlette's and FastAPI's threads."""

from onbudget.deadlines import threads
from onbudget.deadlines.patching import Patches


def install(patches: Patches) -> None:
    threads.install_anyio_hooks()
    patches.set(threads, "limiters_obey", True)
