"""Run servers in child processes that always end when their parent does."""

import asyncio
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from onbudget.lab.load import LOOPBACK

T = TypeVar("T")

START_LIMIT = 60.0
USER_SETTINGS = re.compile(
    r"(ONBUDGET|KUBERNETES|UVICORN)_.*|.*_PROXY|WEB_CONCURRENCY|FORWARDED_ALLOW_IPS", re.I
)
"""Variables with the user's own settings and proxies, which must not reach the lab."""


class Server(subprocess.Popen[bytes]):
    """`python -m COMMAND`, which must log the address that it listens on."""

    def __init__(
        self, *command: str, env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not USER_SETTINGS.fullmatch(k)}
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        super().__init__(
            [sys.executable, "-P", "-m", __name__, *command],
            cwd=cwd,
            env=inherited | {"ONBUDGET_STORE": "embedded"} | dict(env or {}),
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl+C goes to the parent, which then ends the child.
        )

    async def ready(self) -> Self:
        for _ in range(round(START_LIMIT / 0.02)):
            ended = self.poll() is not None
            self._log.seek(0)
            if found := re.search(rf"on (http://{LOOPBACK}:(\d+))\s", log := self._log.read()):
                self.url, self.port = found[1], int(found[2])
                return self
            if ended:
                break
            await asyncio.sleep(0.02)
        raise ChildProcessError(f"A server did not start. Its output was:\n{log}")

    async def ended(self) -> None:
        while self.poll() is None:
            await asyncio.sleep(0.02)

    def __exit__(self, *_: object) -> None:
        if self.poll() is None:
            _kill_with_workers(self.pid)
        super().__exit__(None, None, None)
        self._log.close()


def allow_many_sockets() -> None:
    """Raise the limit on open files, for this process and its children. macOS starts at 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but every stop signal cancels the work, so that its clean-up runs.
    That includes a second Ctrl+C. The process then exits with the signal's usual status."""
    received = []

    def stop(number: int) -> None:
        received.append(number)
        task.cancel()

    with asyncio.Runner() as runner, suppress(asyncio.CancelledError):
        task = runner.get_loop().create_task(work)
        with suppress(NotImplementedError, AttributeError):  # Windows has only Ctrl+C.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                runner.get_loop().add_signal_handler(number, stop, number)
        return runner.run(asyncio.wait_for(task, None))
    sys.exit(128 + (received or [signal.SIGINT])[0])


def _exit_with_parent() -> None:
    os.read(0, 1)  # The pipe closes when the parent ends, even by kill -9.
    _kill_with_workers(os.getpid())


def _kill_with_workers(pid: int) -> None:
    if sys.platform == "win32":
        os.kill(pid, signal.SIGTERM)
    else:
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
