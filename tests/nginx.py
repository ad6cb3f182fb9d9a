"""A real nginx for tests. Import the `nginx` fixture, or use `running_nginx` in a wider one."""

import os
import shutil
import socket
from contextlib import ExitStack, contextmanager

import pytest

from tests.conftest import Served, eventually
from tests.peer import free_port

# One process, which keeps the user's identity and so can write in the test's folder.
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    %s
}
"""


@contextmanager
def running_nginx(http, folder):
    """`http` is the body of the `http` block, in which `LISTEN` stands for a free address.
    Gives the process, with its `url`, `port` and `log`."""
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if not program:
        pytest.skip("needs nginx: `apt-get install nginx`, or `brew install nginx`")
    port = free_port()
    (folder := folder / f"nginx-{port}").mkdir()
    (folder / "nginx.conf").write_text(CONFIG % http.replace("LISTEN", f"127.0.0.1:{port}"))
    proxy = Served([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"], folder, {})
    proxy.port, proxy.url = port, f"http://127.0.0.1:{port}"

    def listening():
        assert proxy.process.poll() is None, proxy.log
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listening)
        yield proxy
    finally:
        proxy.kill()


@pytest.fixture
def nginx(tmp_path):
    """`nginx("server { listen LISTEN; ... }")` starts one, and ends it after the test."""
    with ExitStack() as started:
        yield lambda http: started.enter_context(running_nginx(http, tmp_path))
