"""uvloop, whose loop has a `run_in_executor` of its own."""

import uvloop

from onbudget.deadlines import threads
from onbudget.deadlines.patching import Patches


def install(patches: Patches) -> None:
    threads.install_executor_hooks()
    patches.wrap(uvloop.Loop, "run_in_executor", threads.submit_under_deadline)
