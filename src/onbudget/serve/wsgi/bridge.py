"""An ASGI app that runs a WSGI app in threads. Only the event loop waits for slow clients."""

import asyncio
import contextvars
import io
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from onbudget.deadlines.scope import remaining
from onbudget.middleware.asgi import Receive, Scope, Send
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.idempotency.layer import Refusal
from onbudget.serve.thread_pool import ThreadPool
from onbudget.serve.wsgi.buffers import MAX_BODY, BufferPool
from onbudget.serve.wsgi.environ import build_environ
from onbudget.serve.wsgi.input import ClientDisconnected, Input
from onbudget.serve.wsgi.output import Output

THREADS = 40


class Bridge:
    def __init__(self, wsgi_app: Any, size: int = THREADS) -> None:
        self._app = wsgi_app
        self.threads = ThreadPool(size, "WSGI")
        self._buffers = BufferPool()
        # Requests that start before their body has arrived may block a thread while they read.
        self._large_uploads = asyncio.Semaphore(max(size // 4, 1))
        # As under gunicorn, requests arrive with this prefix. If a scope has no `root_path`, the
        # server must set it to this before the middleware matches routes.
        self.script_name = os.environ.get("SCRIPT_NAME", "").rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            environ = build_environ(scope, scope.get("root_path") or self.script_name)
            if environ.get("CONTENT_LENGTH", "0") != "0" or "HTTP_TRANSFER_ENCODING" in environ:
                await self._run_with_body(environ, receive, send)
            else:
                await self._run(environ, None, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})

    async def _run_with_body(self, environ: dict[str, Any], receive: Receive, send: Send) -> None:
        body = Input(receive, self._buffers)
        environ["wsgi.input"] = io.BufferedReader(body)
        try:
            try:
                if int(environ.get("CONTENT_LENGTH", "").lstrip("0") or 0) <= self._largest_body():
                    await body.read_ahead()
            except ClientDisconnected:
                return
            except OSError:
                await Refusal("no_room_for_body").send(environ["asgi.scope"], send)
                return
            if body.arrived:  # Without a length, Django reads nothing and Flask checks no limit.
                environ["CONTENT_LENGTH"] = str(body.size)
                environ.pop("HTTP_TRANSFER_ENCODING", None)
                await self._run(environ, body, receive, send)
            else:
                budget, slot = _budget(environ), self._large_uploads.acquire()
                await (budget.pause_while(slot) if budget else slot)
                try:
                    await self._run(environ, body, receive, send)
                finally:
                    self._large_uploads.release()
        finally:
            body.discard()

    def _largest_body(self) -> int:
        """Flask will probably refuse a body over its own limit, so we do not wait for one."""
        config = getattr(self._app, "config", None)
        own = config.get("MAX_CONTENT_LENGTH") if isinstance(config, Mapping) else None
        return min(own, MAX_BODY) if isinstance(own, int) else MAX_BODY

    async def _run(
        self, environ: dict[str, Any], body: Input | None, receive: Receive, send: Send
    ) -> None:
        output = Output(receive, send, body, self._buffers)
        run = contextvars.copy_context().run
        try:
            try:
                job = self.threads.submit(run, self._in_thread, environ, output)
                self.threads.watch(job, output.progress)
                await asyncio.wrap_future(job)
            except Exception:
                await output.flush()
                raise
            await output.flush()
        finally:
            output.close()

    def _in_thread(self, environ: dict[str, Any], output: Output) -> None:
        try:
            with suppress(ClientDisconnected):
                output.run(_skip_expired if remaining() == 0 else self._app, environ)
        except StopIteration as error:  # A future cannot hold this error, and would never end.
            raise RuntimeError("The app raised StopIteration.") from error


def _budget(environ: dict[str, Any]) -> Budget | None:
    return context.budget if (context := environ["asgi.scope"].get(CONTEXT)) else None


def _skip_expired(environ: object, start_response: Callable[..., object]) -> Iterable[bytes]:
    """Runs instead of the app if the deadline passed while the request waited for a thread. The
    client already has a 504. This 503 tells the idempotency layer that nothing was done."""
    start_response("503 Service Unavailable", [("Content-Length", "0")])
    return []
