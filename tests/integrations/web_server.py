"""An HTTP/1.1 server on loopback. The first part of the path says how it answers."""

import select
import socket
import threading
from contextlib import suppress

from tests.integrations.case import SLOW

_OK = b"HTTP/1.1 200 OK\r\n"
_CHUNKED = _OK + b"Transfer-Encoding: chunked\r\n\r\n"
_BUSY = b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nRetry-After: %s\r\n\r\n"
DRIPS = {
    "headers": (_OK + b"Padding: ", b"x"),
    "length": (_OK + b"Content-Length: 100000\r\n\r\n", b"x"),
    "chunks": (_CHUNKED, b"1\r\nx\r\n"),
    "until-closed": (_OK + b"Connection: close\r\n\r\n", b"x"),
}
"""The start of each answer that never ends, and the part that is repeated."""


class WebServer:
    """/echo/WORD, /wait/SECONDS, /late-body/SECONDS, /busy/RETRY_AFTER, /drip/KIND and /deaf."""

    def __init__(self, tls=None):
        self.seen, self.waiting, self._tls = [], set(), tls
        self._closed = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock = self._listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError):
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True)
            with sock, sock.makefile("rb") as reader:
                while line := reader.readline():
                    headers = {}
                    while header := reader.readline().strip():
                        name, _, value = header.decode().partition(": ")
                        headers[name.lower()] = value
                    self.seen.append((path := line.split()[1].decode(), headers))
                    if path == "/deaf":
                        self._closed.wait(SLOW)
                        return
                    reader.read(int(headers.get("content-length", 0)))
                    self._answer(sock, *path.split("/")[1:3])

    def _answer(self, sock, how, value):
        if how == "busy":
            return sock.sendall(_BUSY % value.encode())
        if how == "drip":
            start, part = DRIPS[value]
            sock.sendall(start)
            for _ in range(SLOW * 200):
                self._wait(sock, 0.005)
                sock.sendall(part)
            raise ConnectionError
        if how == "wait":
            self._wait(sock, float(value))
        sock.sendall(_OK + b"Content-Length: %d\r\n\r\n" % len(value))
        if how == "late-body":
            self._wait(sock, float(value))
        return sock.sendall(value.encode())

    def _wait(self, sock, seconds):
        self.waiting.add(sock)
        has_left = select.select([sock], [], [], seconds)[0]
        self.waiting.discard(sock)
        if has_left:
            raise ConnectionError

    def close(self):
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
