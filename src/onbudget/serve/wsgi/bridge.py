"""An ASGI app that runs a WSGI app in threads. Only the event loop waits for slow clients."""

import asyncio
import contextvars
import io
import os
import sys
import wsgiref.util
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from onbudget.deadlines.scope import remaining
from onbudget.deadlines.threads import submit_under_deadline
from onbudget.middleware.asgi import Receive, Scope, Send
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.idempotency.layer import Refusal
from onbudget.serve.watchdog import ThreadPool
from onbudget.serve.wsgi.buffers import MAX_BODY, BufferPool, ClientDisconnected, Input
from onbudget.serve.wsgi.output import Output

THREADS = 40
_UNPREFIXED = {b"content-length": "CONTENT_LENGTH", b"content-type": "CONTENT_TYPE"}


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
            environ = _build_environ(scope, scope.get("root_path") or self.script_name)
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
                context, slot = environ["asgi.scope"].get(CONTEXT), self._large_uploads.acquire()
                await (context.budget.pause_while(slot) if context and context.budget else slot)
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
        run = contextvars.copy_context().run
        with closing(Output(receive, send, body, self._buffers)) as output:
            try:
                job = submit_under_deadline(
                    self.threads.submit, run, self._in_thread, environ, output
                )
                self.threads.watch(job, output.progress)
                await asyncio.wrap_future(job)
            except Exception:
                await output.flush()
                raise
            await output.flush()

    def _in_thread(self, environ: dict[str, Any], output: Output) -> None:
        try:
            with suppress(ClientDisconnected):
                output.run(_skip_expired if remaining() == 0 else self._app, environ)
        except StopIteration as error:  # A future cannot hold this error, and would never end.
            raise RuntimeError("The app raised StopIteration.") from error


def _skip_expired(environ: object, start_response: Callable[..., object]) -> Iterable[bytes]:
    """Runs instead of the app if the deadline passed while the request waited for a thread. The
    client already has a 504. This 503 tells the idempotency layer that nothing was done."""
    start_response("503 Service Unavailable", [("Content-Length", "0")])
    return []


class FileWrapper(wsgiref.util.FileWrapper):
    """It can seek. Otherwise Flask would read a file from its start to serve a range."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("seekable", "seek", "tell"):
            raise AttributeError(name)
        return getattr(self.filelike, name)


def _build_environ(scope: Scope, script_name: str) -> dict[str, Any]:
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
        # `X_User` would look like a gateway's `X-User`, and `Proxy` like the HTTP_PROXY variable.
        if b"_" in name or name == b"proxy":
            continue
        key = _UNPREFIXED.get(name) or "HTTP_" + name.decode("latin-1").upper().replace("-", "_")
        text = value.decode("latin-1")
        if key in environ:
            text = environ[key] + ("; " if name == b"cookie" else ",") + text
        environ[key] = text
    if "CONTENT_LENGTH" not in environ:
        environ["wsgi.input_terminated"] = True  # Without this, Flask sees no chunked body.
    return environ
