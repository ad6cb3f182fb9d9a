from types import SimpleNamespace

import pytest
import trustme

from onbudget import DeadlineExceeded, deadline, instrument
from tests.conftest import eventually
from tests.integrations.case import SLOW
from tests.integrations.either import caller
from tests.integrations.grpc_server import OPTIONS, GrpcServer

SOON, HANG = 0.1, str(SLOW).encode()


@pytest.fixture(params=[False, True], ids=["sync", "aio"])
async def it(request):
    """A secure channel with an interceptor of the user's, made before `instrument()`."""
    grpc, is_aio, codes = pytest.importorskip("grpc"), request.param, []

    class Interceptor(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, proceed, details, request):
            codes.append((outcome := proceed(details, request)).code())
            return outcome

    class AioInterceptor(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, proceed, details, request):
            try:
                await (call := await proceed(details, request))
            except grpc.aio.AioRpcError as error:
                codes.append(error.code())
                if error.details().startswith("No time"):
                    raise
            return call

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    with GrpcServer(grpc.ssl_server_credentials([pair])) as server:
        trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        target = f"127.0.0.1:{server.port}", trust, OPTIONS
        if is_aio:
            channel = grpc.aio.secure_channel(*target, interceptors=[AioInterceptor()])
        else:
            channel = grpc.intercept_channel(grpc.secure_channel(*target), Interceptor())
        call, unary = caller(is_aio), channel.unary_unary("/t/Unary")
        await call(unary, b"0")
        with instrument("grpc"):
            yield SimpleNamespace(**locals())
        await call(channel.close)


async def test_a_call_carries_the_shorter_deadline(it):
    for budget, own in ((SLOW, None), (SLOW, 100 * SLOW), (100 * SLOW, SLOW)):
        with deadline(budget):
            await it.call(it.unary, b"0", timeout=own)
        assert SLOW / 2 < it.server.times_left[-1] < SLOW + 1


@pytest.mark.parametrize("budget", [0, SOON])
async def test_the_caller_and_the_interceptor_get_grpcs_own_code(it, budget):
    with pytest.raises(DeadlineExceeded, match="a gRPC call") as caught, deadline(budget):
        await it.call(it.unary, HANG)
    assert isinstance(caught.value, it.grpc.RpcError) and "gRPC" in caught.value.details()
    assert caught.value.code() is it.codes[-1] is it.grpc.StatusCode.DEADLINE_EXCEEDED
    assert budget or len(it.server.times_left) == 1


async def test_streams_do_not_carry_it_but_the_wait_for_an_uploads_answer_ends(it):
    upload, download = it.channel.stream_unary("/t/Upload"), it.channel.unary_stream("/t/Download")
    with deadline(SOON):
        stream = download(b"0.15")
        assert await it.call(stream.read if it.is_aio else stream.next) == b"0.15"
    with pytest.raises(DeadlineExceeded), deadline(SOON):
        await it.call(upload, iter([HANG]))
    eventually(lambda: not it.server.busy, SLOW / 2)
    assert all(left is None or left > 1e6 for left in it.server.times_left)


def test_a_future_is_collected_after_the_deadline(grpc_server, instrumented):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{grpc_server.port}", OPTIONS) as channel:
        unary = channel.unary_unary("/t/Unary")
        with deadline(SLOW):
            assert unary.with_call(b"0")[1].code() is grpc.StatusCode.OK
            assert (quick := unary.future(b"0")).exception() is None
        with deadline(SOON):
            slow = unary.future(HANG)
            eventually(slow.done, SLOW / 2)
            assert quick.result() == b"0"
        assert isinstance(slow.exception(), DeadlineExceeded)
        with pytest.raises(DeadlineExceeded):
            slow.result()
