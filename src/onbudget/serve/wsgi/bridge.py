"""Run a WSGI app in a pool of threads, as an ASGI app. The waits for callers stay on the loop."""

import asyncio
import contextvars
import io
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from onbudget.deadlines.scope import remaining
from onbudget.middleware.asgi import Receive, Scope, Send
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.idempotency.refusals import Refusal
from onbudget.serve.thread_pool import Executor
from onbudget.serve.wsgi.buffers import MAX_BODY, Buffers
from onbudget.serve.wsgi.files import FileWrapper
from onbudget.serve.wsgi.input import CallerGone, Input
from onbudget.serve.wsgi.output import Output

THREADS = 40
_UNPREFIXED = {b"content-length": "CONTENT_LENGTH", b"content-type": "CONTENT_TYPE"}


class Bridge:
    """An ASGI app that runs a WSGI app in a pool of `size` threads."""

    def __init__(self, wsgi_app: Any, size: int = THREADS) -> None:
        self._app = wsgi_app
        self.threads = Executor(size, "WSGI")
        self._buffers = Buffers()
        self._large_uploads = asyncio.Semaphore(max(size // 4, 1))
        """For requests that start before their body has arrived, and so may wait in a thread."""
        self.script_name = os.environ.get("SCRIPT_NAME", "").rstrip("/")
        """A prefix that requests arrive with, as under gunicorn. Where a scope has no `root_path`,
        the server should set it to this before the middleware matches routes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            environ = _environ(scope, scope.get("root_path") or self.script_name)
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
            except CallerGone:
                return
            except OSError:
                await Refusal("no_room_for_body").send(environ["asgi.scope"], send)
                return
            if body.arrived:  # Without a length, Django reads nothing and Flask checks no limit.
                environ["CONTENT_LENGTH"] = str(body.size)
                environ.pop("HTTP_TRANSFER_ENCODING", None)
                await self._run(environ, body, receive, send)
            else:
                budget, turn = _budget(environ), self._large_uploads.acquire()
                await (budget.pause_while(turn) if budget else turn)
                try:
                    await self._run(environ, body, receive, send)
                finally:
                    self._large_uploads.release()
        finally:
            body.abandon()

    def _largest_body(self) -> int:
        """Flask will most likely refuse a body over its own limit, so we do not wait for that."""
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
            with suppress(CallerGone):
                output.run(_too_late if remaining() == 0 else self._app, environ)
        except StopIteration as error:  # A future cannot carry it, and would never end.
            raise RuntimeError("The app raised StopIteration.") from error


def _budget(environ: dict[str, Any]) -> Budget | None:
    return context.budget if (context := environ["asgi.scope"].get(CONTEXT)) else None


def _too_late(environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
    """A request cannot be taken out of the queue for a thread, but it need not run. Its caller
    has had a 504. This 503 tells the idempotency layer that nothing was done."""
    start_response("503 Service Unavailable", [("Content-Length", "0")])
    return []


def _environ(scope: Scope, script_name: str) -> dict[str, Any]:
    script_name = script_name.rstrip("/").encode(errors="surrogateescape").decode("latin-1")
    raw_path, query = scope.get("raw_path"), scope["query_string"].decode("latin-1")
    if raw_path and "\ufffd" in scope["path"]:  # It stands for bytes that are not UTF-8.
        path = unquote_to_bytes(raw_path).decode("latin-1")
    else:
        path = scope["path"].encode().decode("latin-1")
    target = raw_path.decode("latin-1") if raw_path else quote(scope["path"])
    if (path + "/").startswith(script_name + "/"):
        path = path[len(script_name) :]
    host, port = scope.get("server") or ("localhost", 80)
    environ: dict[str, Any] = {
        "asgi.scope": scope,
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": script_name,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "RAW_URI": f"{target}?{query}" if query else target,
        "SERVER_SOFTWARE": "onbudget",
        "SERVER_NAME": host,
        "SERVER_PORT": str(port or 0),
        "SERVER_PROTOCOL": "HTTP/" + scope["http_version"],
        "REMOTE_ADDR": "",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.input": io.BytesIO(),
        "wsgi.errors": sys.stderr,
        "wsgi.file_wrapper": FileWrapper,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
    if client := scope.get("client"):
        environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = client[0], str(client[1])
    for name, value in scope["headers"]:
        # `X_User` would pass for the `X-User` that a gateway sets, and `Proxy` for the
        # HTTP_PROXY variable.
        if b"_" in name or name == b"proxy":
            continue
        key = _UNPREFIXED.get(name) or "HTTP_" + name.decode("latin-1").upper().replace("-", "_")
        text = value.decode("latin-1")
        if key in environ:
            text = environ[key] + ("; " if name == b"cookie" else ",") + text
        environ[key] = text
    if "CONTENT_LENGTH" not in environ:
        environ["wsgi.input_terminated"] = True  # Or Flask would read a chunked body as empty.
    return environ
