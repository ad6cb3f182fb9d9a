import selectors
import socket
import threading
from contextlib import suppress


class Proxy:
    """Forwards to a port on loopback. While `silent`, it accepts and reads but forwards nothing."""

    def __init__(self, port):
        self._target, self.silent, self._closed = ("127.0.0.1", port), False, False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        while not self._closed:
            for key, _ in self._selector.select(0.02):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj.fileno() != -1:
                    self._forward(key.fileobj, key.data)
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _accept(self):
        near, far = self._listener.accept()[0], socket.create_connection(self._target)
        for source, target in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(source, selectors.EVENT_READ, target)

    def _forward(self, source, target):
        with suppress(OSError):
            if data := source.recv(65536):
                return None if self.silent else target.sendall(data)
        for sock in (source, target):
            self._selector.unregister(sock)
            sock.close()
        return None

    def close(self):
        self._closed = True
        self._thread.join()
