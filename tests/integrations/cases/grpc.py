from tests.integrations.case import SLOW, Case
from tests.integrations.grpc_server import OPTIONS


class Grpc(Case):
    library = "grpc"

    def server(self, request):
        self._server = request.getfixturevalue("grpc_server")
        import grpc  # Not when the tests are collected, which every test process does.

        self.grpc, self.error = grpc, grpc.RpcError
        return self._server.port

    def open(self, port, *, timeout=None, pool_size=None):
        self.channel = self.grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS)
        self.call, self.timeout = self.channel.unary_unary("/t/Unary"), timeout

    def quick(self):
        assert self.slow(0) == b"0"

    def slow(self, seconds=SLOW):
        return self.call(str(seconds).encode(), timeout=self.timeout)

    def still_running(self):
        return self._server.busy

    def close(self):
        self.channel.close()


class GrpcFuture(Grpc):
    def slow(self, seconds=SLOW):
        return self.call.future(str(seconds).encode(), self.timeout).result()


class AsyncGrpc(Grpc):
    async def open(self, port, *, timeout=None, pool_size=None):
        self.channel = self.grpc.aio.insecure_channel(f"127.0.0.1:{port}", OPTIONS)
        self.call, self.timeout = self.channel.unary_unary("/t/Unary"), timeout

    async def quick(self):
        assert await self.slow(0) == b"0"

    async def slow(self, seconds=SLOW):
        return await super().slow(seconds)

    async def close(self):
        await self.channel.close()


CASES = [Grpc, GrpcFuture, AsyncGrpc]
