"""A gRPC server with generic handlers. A request is the seconds that its answer takes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

# gRPC's fork handlers would run, and may block, in every later test that forks.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class GrpcServer:
    def __init__(self, credentials=None):
        grpc = pytest.importorskip("grpc")
        self.times_left, self.busy = [], []
        handlers = {
            "Unary": grpc.unary_unary_rpc_method_handler(self._sleep),
            "Upload": grpc.stream_unary_rpc_method_handler(lambda r, c: self._sleep(next(r), c)),
            "Download": grpc.unary_stream_rpc_method_handler(lambda *a: iter([self._sleep(*a)])),
        }
        self._threads = ThreadPoolExecutor(4)
        self._server = grpc.server(
            self._threads, [grpc.method_handlers_generic_handler("t", handlers)]
        )
        if credentials:
            self.port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def _sleep(self, request, context):
        self.times_left.append(context.time_remaining())
        self.busy.append(ended := threading.Event())
        if context.add_callback(ended.set):
            ended.wait(float(request))
        self.busy.remove(ended)
        return request

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._threads.shutdown()
