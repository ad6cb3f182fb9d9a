"""An HTTP server that does as its script says, step by step, and notes what it receives."""

import select
import socket
import struct
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def reply(status=200, body=b"ok", after=0, **headers):
    def step(handler):
        if after and handler.hung_up_within(after):
            return
        handler.send_response(status)
        handler.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return step


def hang(handler):
    handler.hung_up_within(30)


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.close_connection = True


def half_a_body(then):
    def step(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf ")
        then(handler)

    return step


def drip(start, count=600, every=0.05):
    """Send `start`, and then one byte at a time."""

    def step(handler):
        handler.wfile.write(start)
        for _ in range(count):
            if handler.hung_up_within(every):
                return
            handler.wfile.write(b"x")

    return step


def events(*parts, status=200, content_type="text/event-stream", **headers):
    """A chunked body. Each part is a chunk, a pause in seconds, or a step that ends the body."""

    def step(handler):
        head = {"Transfer-Encoding": "chunked", "Content-Type": content_type, **headers}
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in head.items())
        # What has no pause before it is sent in one write, so a busy machine cannot delay a part.
        ready = f"HTTP/1.1 {status} Any\r\n{lines}\r\n".encode()
        for part in parts:
            if isinstance(part, bytes):
                ready += b"%x\r\n%b\r\n" % (len(part), part)
                continue
            handler.wfile.write(ready)
            ready = b""
            if callable(part):
                return part(handler)
            if handler.hung_up_within(part):
                return None
        return handler.wfile.write(ready + b"0\r\n\r\n")

    return step


def pings(ping=b": ping\n\n"):
    """The parts of a stream that stays alive for 30 s, and says nothing."""
    return [0.02, ping] * 1500


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def _serve(self):
        self.seen = SimpleNamespace(
            method=self.command,
            path=self.path,
            headers=self.headers,
            body=self._body(),
            port=self.client_address[1],
            hung_up=False,
        )
        peer = self.server
        with peer.lock:
            step = peer.steps[min(len(peer.seen), len(peer.steps) - 1)]
            peer.seen.append(self.seen)
        step(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _serve

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def hung_up_within(self, seconds):
        self.seen.hung_up = bool(select.select([self.connection], [], [], seconds)[0])
        self.close_connection = self.close_connection or self.seen.hung_up
        return self.seen.hung_up

    def log_message(self, *_):
        pass


class Peer(ThreadingHTTPServer):
    """The last step is repeated for every further request."""

    request_queue_size = 512

    def __init__(self, steps, tls=None, port=0, host="127.0.0.1"):
        super().__init__((host, port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.steps, self.seen, self.lock = steps or [reply()], [], threading.Lock()
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def shutdown_request(self, request):
        request.close()  # With no orderly shutdown first, so that `reset` is a real reset.

    def close(self):
        self.shutdown()
        self.server_close()


@cache
def _open_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.socket()
        client.bind(("127.0.0.1", 0))
        client.connect(server.getsockname())
        return client, server.accept()[0]


def closed_port():
    """A port that refuses connections. We keep it in use, so no other test's server can get it."""
    return _open_connection()[0].getsockname()[1]


def free_port():
    """A port for a server that cannot pick its own. For a refused connection, use `closed_port`."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]
