"""Build the WSGI environ of a request from its ASGI scope."""

import io
import sys
import wsgiref.util
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from onbudget.middleware.asgi import Scope

_UNPREFIXED = {b"content-length": "CONTENT_LENGTH", b"content-type": "CONTENT_TYPE"}


class FileWrapper(wsgiref.util.FileWrapper):
    """It can seek. Otherwise Flask would read a file from its start to serve a range."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("seekable", "seek", "tell"):
            raise AttributeError(name)
        return getattr(self.filelike, name)


def build_environ(scope: Scope, script_name: str) -> dict[str, Any]:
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
