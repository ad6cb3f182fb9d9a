"""Servers that the tests of one module share, and a caller that writes HTTP by hand."""

import http.client
import shutil
import socket
import ssl
import sys
from contextlib import contextmanager

import pytest
import trustme

from tests.conftest import Served


@contextmanager
def shared_server(app, folder, toml, *, tls=False, env=None):
    (folder / "onbudget.toml").write_text(toml)
    command = [sys.executable, "-m", "onbudget", "serve", app, "--port", "0"]
    trust = None
    if tls:
        authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(trust)
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(folder / "pem")
        command += ["--ssl-certfile", "pem"]
    server = Served(command, folder, {"ONBUDGET_STORE_DIR": str(folder), **(env or {})})
    server.trust = trust
    try:
        yield server.ready()
    finally:
        server.kill()


def start_haproxy(spawn, folder, config):
    """Return its port. `config` must have `bind fd@0`, which is a socket that already listens."""
    if not (haproxy := shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")):
        pytest.skip("needs HAProxy: `apt-get install haproxy`, or `brew install haproxy`")
    (folder / "haproxy.cfg").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        spawn([haproxy, "-f", "haproxy.cfg"], stdin=sock)
        return sock.getsockname()[1]


def request(line, *headers, body=None):
    sized = [] if body is None else [f"Content-Length: {len(body)}"]
    lines = [line if "HTTP/" in line else f"{line} HTTP/1.1", "Host: x", *headers, *sized]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (body or b"")


def chunked(*chunks, trailers=b""):
    framed = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    return framed + b"0\r\n" + trailers + b"\r\n"


class Wire:
    """One connection."""

    def __init__(self, server, data=b""):
        self.sock = socket.socket()
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.settimeout(20)
        self.sock.connect(("127.0.0.1", server.port))
        if trust := getattr(server, "trust", None):
            self.sock = trust.wrap_socket(self.sock, server_hostname="127.0.0.1")
        self.file = self.sock.makefile("rb")
        self.send = self.sock.sendall
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()
        self.sock.close()

    def head(self):
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        return status

    def body(self):
        if self.headers["transfer-encoding"] is None:
            return self.file.read(int(self.headers["content-length"]))
        chunks = []
        while size := int(self.file.readline(), 16):
            chunks.append(self.file.read(size + 2)[:-2])
        self.file.readline()
        return b"".join(chunks)

    def response(self):
        return self.head(), self.body()

    def ended(self):
        return self.file.read() == b""


def ask(server, data):
    with Wire(server, data) as wire:
        return wire.response()
