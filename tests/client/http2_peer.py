"""An HTTP/2 server with no TLS, in threads, that does as its script says."""

import socket
import struct
import threading
from contextlib import suppress
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings


class Link:
    """One connection. A step is a function of the link and a request."""

    def __init__(self, peer, sock):
        self.peer, self.sock, self.lock = peer, sock, threading.RLock()
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.h2.local_settings = h2.settings.Settings(
            client=False,
            initial_values={h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: peer.max_streams},
        )
        self.requests, self.last = {}, None

    def answer(self, request, status=200, body=b"ok", headers=()):
        with self.lock, suppress(h2.exceptions.ProtocolError, OSError):
            self.h2.send_headers(request.stream, [(":status", str(status)), *headers])
            for start in range(0, len(body), 16384):
                self.h2.send_data(request.stream, body[start : start + 16384])
            self.h2.end_stream(request.stream)
            self.flush()

    def reset(self, request, code):
        with self.lock:
            self.h2.reset_stream(request.stream, code)
            self.flush()

    def go_away(self, last):
        """Written by hand, since h2 would answer nothing after it."""
        with self.lock:
            self.flush()
            self.last = last
            self.sock.sendall(b"\0\0\x08\x07\0\0\0\0\0" + struct.pack(">II", last, 0))

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def run(self):
        with self.sock, suppress(OSError):
            self.h2.initiate_connection()
            self.flush()
            while data := self.sock.recv(65536):
                with self.lock:
                    for event in self.h2.receive_data(data):
                        self._handle(event)
                    self.flush()

    def _handle(self, event):
        stream = getattr(event, "stream_id", 0)
        if self.last is not None and stream > self.last:
            return
        if isinstance(event, h2.events.RequestReceived):
            request = SimpleNamespace(link=self, stream=stream, body=b"", cancelled=False)
            request.path = dict(event.headers)[b":path"].decode()
            self.requests[stream] = request
            self.peer.on_headers(self, request)
        elif isinstance(event, h2.events.DataReceived):
            self.requests[stream].body += event.data
            self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
        elif isinstance(event, h2.events.StreamReset):
            self.requests[stream].cancelled = True
        elif isinstance(event, h2.events.StreamEnded):
            self.peer.arrived(self, self.requests[stream])


class Http2Peer:
    """The last step is repeated for every further request."""

    def __init__(self, steps, max_streams=100, on_headers=lambda link, request: None):
        self.steps, self.max_streams, self.on_headers = steps, max_streams, on_headers
        self.seen, self.links, self._lock = [], [], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                self.links.append(link := Link(self, self._listener.accept()[0]))
                link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=link.run, daemon=True).start()

    def arrived(self, link, request):
        with self._lock:
            step = self.steps[min(len(self.seen), len(self.steps) - 1)]
            self.seen.append(request)
        step(link, request)

    def close(self):
        for sock in (self._listener, *(link.sock for link in self.links)):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()
