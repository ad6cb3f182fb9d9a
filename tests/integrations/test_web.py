"""What the conformance suite cannot ask of every library: the phases of an HTTP call."""

import asyncio
import http.client
import inspect
import logging
import logging.handlers
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial

import httpcore
import httpcore2
import httpx
import httpx2
import pytest
import requests
import urllib3
from starlette.responses import StreamingResponse

import onbudget
from onbudget import DeadlineExceeded, Middleware, Policy, deadline
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from tests.client.conftest import tls  # noqa: F401
from tests.client.http2_peer import Http2Peer
from tests.conftest import eventually
from tests.integrations.case import SLOW, run
from tests.integrations.cases import web
from tests.integrations.web_server import DRIPS, WebServer
from tests.middleware.asgi import Caller

pytestmark = pytest.mark.usefixtures("instrumented")
BUDGET = 0.04


@pytest.fixture
def server():
    with closing(WebServer()) as server:
        yield server


@pytest.fixture(params=web.CASES)
async def case(request, server, tls):  # noqa: F811
    case = request.param()
    case.tls = tls
    await run(case.open, server.port, pool_size=1)
    yield case
    await run(case.close)


@contextmanager
def is_cut(error=None, budget=BUDGET):
    began = time.monotonic()
    with pytest.raises(DeadlineExceeded) as caught, deadline(budget):
        yield caught
    assert time.monotonic() - began < SLOW / 4
    assert isinstance(caught.value, error or DeadlineExceeded)


async def test_an_answer_that_drips_ends_and_never_looks_whole(case, server):
    for kind in DRIPS:
        with is_cut(case.error):
            await run(case.fetch, f"{server.url}/drip/{kind}")
        await run(case.quick)


async def test_tls_works_and_is_cut_in_its_handshake_and_in_a_body(case, tls):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as silent, is_cut(case.error):
        await run(case.fetch, f"https://127.0.0.1:{silent.getsockname()[1]}/")
    with closing(WebServer(tls.server)) as server:
        with deadline(SLOW):
            assert await run(case.fetch, f"{server.url}/late-body/0.05") == b"0.05"
        read = await run(case.start, f"{server.url}/drip/until-closed")
        with is_cut(case.error):
            await run(read)


async def test_a_name_look_up_ends(case, server, monkeypatch):
    ended = threading.Event()

    def never_answers(*args, **kwargs):
        ended.wait(SLOW)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never_answers)
    with is_cut(case.error):
        await run(case.fetch, f"http://localhost:{server.port}/echo/a")
    ended.set()


async def test_connecting_ends(case):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address), is_cut(case.error):
            await run(case.fetch, f"http://127.0.0.1:{address[1]}/")


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_sending_ends(case, server):
    with is_cut(case.error):
        await run(case.fetch, f"{server.url}/deaf", bytes(2**24))
    await run(case.quick)


async def test_a_clean_up_call_gets_the_grace_and_a_retry_does_not(case, server):
    with deadline(BUDGET):
        for _ in range(2):
            with pytest.raises(DeadlineExceeded):
                await run(case.fetch, f"{server.url}/wait/0.5")
        await run(case.quick)
    assert [path for path, _ in server.seen].count("/wait/0.5") <= 1


async def test_a_body_that_we_stream_on_is_free_of_the_deadline(case, server):
    async def app(scope, receive, send):
        read = await run(case.start, f"{server.url}/late-body/0.3")

        async def body():
            yield await run(read)

        await StreamingResponse(body())(scope, receive, send)

    answer = await Caller(Middleware(app, budget=0.25))
    # A busy machine may be late with the headers. A cut of the body would raise.
    assert (answer.status, answer.body) == (200, b"0.3") or answer.status == 504


async def test_no_header_is_added(case, server):
    await run(case.quick)
    with deadline(SLOW):
        await run(case.quick)
    assert server.seen[0][1] == server.seen[1][1]


@pytest.mark.parametrize("case", [web.AsyncHttpx, web.AsyncHttpx2, web.Aiohttp], indirect=True)
async def test_cuts_at_any_moment_leak_no_slot_and_mix_up_no_answers(case):
    async def call(budget):
        with suppress(DeadlineExceeded):
            async with deadline(budget):
                await case.quick()

    for turn in range(60):
        await asyncio.gather(*(call(0.001 + (turn + each) * 0.0001) for each in range(4)))
    with deadline(SLOW / 4):
        await case.quick()


def test_a_cut_body_stays_cut_and_answers_no_other_request(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/late-body/0.5")
        response = connection.getresponse()
        with is_cut(budget=0):
            response.read()
        with pytest.raises(DeadlineExceeded):
            response.read()
        eventually(lambda: not server.waiting)
        connection.close()
        connection.request("GET", "/echo/a")
        assert connection.getresponse().read() == b"a"


def test_errors_have_the_attributes_of_the_librarys_own(server):
    url = f"{server.url}/wait/{SLOW}"
    for get in requests.get, partial(httpx2.get, verify=False):
        with is_cut() as caught:
            get(url)
        assert str(caught.value.request.url) == url
        assert "an HTTP call" in str(caught.value) and "wait/" not in str(caught.value)


@pytest.mark.parametrize("retry_after", [SLOW, 0])
def test_urllib3_does_not_pause_past_the_deadline(server, retry_after):
    retries = urllib3.Retry(9, status_forcelist=[503], backoff_factor=SLOW)
    with requests.Session() as session, is_cut(requests.Timeout, SLOW / 2):
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        session.get(f"{server.url}/busy/{retry_after}")
    assert len(server.seen) == (1 if retry_after else 2)


def test_urllib3_still_retries_while_there_is_time(server):
    retries = urllib3.Retry(2, status_forcelist=[503], backoff_factor=0.01)
    with pytest.raises(urllib3.exceptions.MaxRetryError), deadline(SLOW):
        urllib3.PoolManager().request("GET", f"{server.url}/busy/0", retries=retries)
    assert len(server.seen) == 3


@pytest.mark.parametrize("module", [httpx, httpx2])
async def test_the_retries_of_a_transport_end(module):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}/"
        options = {"retries": 6, "verify": False}
        with is_cut(module.TimeoutException, 0.4):
            module.Client(transport=module.HTTPTransport(**options)).get(url)
        with is_cut(module.TimeoutException, 0.4):
            await module.AsyncClient(transport=module.AsyncHTTPTransport(**options)).get(url)


@pytest.mark.parametrize("module", [httpx, httpx2])
@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
async def test_cutting_an_http2_stream_spares_its_neighbours(module, kind):
    def answer_at_once(link, request):
        if request.path == "/quick":
            link.answer(request)

    async def start(path):
        call = asyncio.ensure_future(run(client.get, f"{peer.url}/{path}"))
        await asyncio.to_thread(eventually, lambda: peer.seen[-1].path == f"/{path}" or call.done())
        return call

    client = getattr(module, kind)(http1=False, http2=True, verify=False, timeout=SLOW)
    with closing(Http2Peer([answer_at_once], max_streams=2)) as peer:
        await run(client.get, f"{peer.url}/quick")
        with deadline(0.1):
            reader = await start("first")  # It reads for the whole connection.
            with onbudget.detached():
                neighbour = await start("neighbour")
            with pytest.raises(DeadlineExceeded):
                await reader
        for path in "second", "third":  # These wait while the neighbour reads.
            with is_cut(module.TimeoutException):
                await run(client.get, f"{peer.url}/{path}")
        other = await start("other")
        with is_cut(module.TimeoutException):  # No stream is free.
            await run(client.get, f"{peer.url}/never")
        for request in peer.seen:
            if request.path in ("/neighbour", "/other"):
                request.link.answer(request)
        assert (await neighbour).text == (await other).text == "ok"
        assert len(peer.links) == 1 and "/never" not in [each.path for each in peer.seen]
        await run(getattr(client, "aclose", None) or client.close)


async def test_our_own_clients_keep_their_own_rules(server):
    policy = Policy(timeouts=[SLOW])
    async with (
        onbudget.AsyncClient(policy=policy, verify=False) as client,
        ClientSession(policy=policy) as session,
    ):

        async def with_aiohttp(url):
            await session.get(url)

        sync_clients = onbudget.Client(policy=policy, verify=False), Session(policy=policy)
        for get in client.get, with_aiohttp, *(each.get for each in sync_clients):
            with is_cut(budget=0.1) as caught:
                await run(get, f"{server.url}/drip/chunks")
            assert "an HTTP call" not in str(caught.value)


def test_a_late_request_still_delivers_its_logs_and_spans(server):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    class Exporter(SpanExporter):
        def export(self, spans):
            requests.post(f"{server.url}/echo/span")

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(Exporter()))
    handler = logging.handlers.HTTPHandler(f"127.0.0.1:{server.port}", "/echo/log", "POST")
    with deadline(0):
        handler.handle(logging.makeLogRecord({}))
    with deadline(0):
        provider.get_tracer("test").start_span("late").end()
    assert [path for path, _ in server.seen] == ["/echo/log", "/echo/span"]


def test_undoing_it_frees_a_body_that_is_open(instrumented, server):
    response = requests.get(f"{server.url}/late-body/0.05", stream=True)
    instrumented.undo()
    with deadline(0):
        assert response.content == requests.get(f"{server.url}/echo/0.05").content


@pytest.mark.parametrize("core", [httpcore, httpcore2])
def test_respx_can_read_the_arguments_of_the_method_that_it_replaces(core):
    assert inspect.getfullargspec(core.ConnectionPool.handle_request).args == ["self", "request"]
