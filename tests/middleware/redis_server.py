"""Real Redis servers, for the tests and the benchmarks. `REDIS_SERVER` names another binary."""

import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.peer import free_port

BINARY = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))


def wait_for(condition):
    end = time.monotonic() + 30
    while True:
        try:
            if condition():
                return
        except (redis.ConnectionError, redis.TimeoutError):
            pass
        assert time.monotonic() < end, "Redis never got there"
        time.sleep(0.01)


class RedisServer:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0))
        self._command = [BINARY, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), *map(str, options)]

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self.client.ping)
        return self

    def kill(self, *_):
        self.client.close()
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, kill

    @contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@contextmanager
def cluster(folder):
    """Two nodes with half of the slots each."""
    with ExitStack() as stack:
        nodes, buses = [], [free_port(), free_port()]
        for n, bus in enumerate(buses):
            options = ["--cluster-enabled", "yes", "--cluster-port", bus]
            options += ["--cluster-config-file", f"node-{n}.conf"]
            nodes.append(stack.enter_context(RedisServer(folder, *options)))
            slots = range(n * 8192, (n + 1) * 8192)
            nodes[n].client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        for node in nodes:
            wait_for(lambda n=node: b"state:ok" in n.client.execute_command("CLUSTER", "INFO"))
        yield nodes


class Address(socketserver.ThreadingTCPServer):
    """Stands for a host name. New connections go to `server`, and open ones stay where they are."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.server, self.url = server, f"redis://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, near, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as far:
            while True:
                [source, *_], _, _ = select.select([near, far], [], [])
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
