"""One connection without a socket, on a virtual clock: its timeouts, and what it writes."""

import asyncio

import pytest
import uvicorn

from onbudget.config.settings import ServerSettings
from onbudget.serve.connection import Connection
from onbudget.serve.cycle import WorkerState
from tests.serve.wire import request
from tests.serve.wire_app import read

pytestmark = pytest.mark.looptime
LIMITS = ServerSettings(read_header_timeout=3, read_timeout=5, idle_timeout=75)
GET = request("GET /")


class Client(asyncio.Transport):
    """It is also the connection's transport."""

    def __init__(self, app, data=b""):
        super().__init__()
        self.writes, self.closed, self.state = [], asyncio.Event(), WorkerState()
        self.state.date_line = b"date: today"
        config = uvicorn.Config(app, interface="asgi3", ws="none", log_config=None)
        self._connection = Connection((config, self.state, {}), LIMITS, False)
        self._connection.connection_made(self)
        self._clock = asyncio.get_running_loop().time
        self._start = self._clock()
        self.write, self.is_closing = self.writes.append, self.closed.is_set
        self.get_write_buffer_size = self.pause_reading = self.resume_reading = int
        self.can_write_eof = bool
        self.send = self._connection.data_received
        self.send(data)

    def close(self):
        if not self.closed.is_set():
            self.closed.set()
            self.lifetime = self._clock() - self._start
            asyncio.get_running_loop().call_soon(self._connection.connection_lost, None)

    async def drip(self, piece, times):
        for _ in range(times):
            await asyncio.sleep(0.7)
            if not self.closed.is_set():
                self.send(piece)

    async def until_closed(self):
        await asyncio.wait_for(self.closed.wait(), 1000)
        assert not self.state.tasks or await asyncio.wait(self.state.tasks)
        return b"".join(self.writes)


def responding(*chunks, headers=(), status=200, before=0, between=0):
    async def app(scope, receive, send):
        await asyncio.sleep(before)
        if await read(receive) is None:
            return
        await send({"type": "http.response.start", "status": status, "headers": iter(headers)})
        if between:
            await asyncio.sleep(between)
        for number, chunk in enumerate(chunks, 1):
            more = number < len(chunks)
            await send({"type": "http.response.body", "body": chunk, "more_body": more})

    return app


SIZED = [(b"Content-Length", b"2")]
OK = responding(b"ok", headers=SIZED)
HEAD = b"HTTP/1.1 200 OK\r\ndate: today\r\ncontent-length: 2\r\n\r\n"


def upload(size):
    return request("POST /", f"Content-Length: {size}")


@pytest.mark.parametrize(
    ("first", "dripped", "statuses", "lifetime"),
    [
        pytest.param(b"", b"", [], 3, id="silent"),
        pytest.param(GET[:20], b"", [408], 3, id="half a header"),
        pytest.param(GET + GET[:-4], b"x", [200, 408], 3, id="dripped header"),
        pytest.param(upload(10**6) + bytes(60_000), b"", [408], 5, id="stalled body"),
        pytest.param(upload(1000), b"x", [408], 5, id="dripped body"),
        pytest.param(GET + b"\r\n", b"", [200], 75, id="idle"),
        pytest.param(GET * 3, b"", [200] * 3, 75, id="pipelined"),
        pytest.param(upload(20 * 1024), bytes(1024), [200], 14 + 75, id="slow upload"),
    ],
)
async def test_each_timeout_closes_the_connection_on_time(first, dripped, statuses, lifetime):
    client = Client(OK, first)
    await client.drip(dripped, 20)
    responses = (await client.until_closed()).split(b"HTTP/1.1 ")[1:]
    assert [int(each[:3]) for each in responses] == statuses
    assert client.lifetime == pytest.approx(lifetime, abs=0.02)


async def test_the_time_that_the_app_takes_does_not_count_against_the_client():
    app = responding(b"ok", headers=SIZED, before=100)
    slow_handler, late_reader = Client(app, GET), Client(app, upload(100_001) + bytes(100_000))
    await asyncio.sleep(102)
    late_reader.send(b"x")
    assert await slow_handler.until_closed() == await late_reader.until_closed() == HEAD + b"ok"


async def test_a_head_shares_a_write_with_its_body_but_does_not_wait_for_it():
    quick, slow = Client(OK, GET), Client(responding(b"ok", headers=SIZED, between=9), GET)
    head_only = Client(OK, request("HEAD /") + GET)
    await asyncio.sleep(0.001)
    assert (quick.writes, slow.writes) == ([HEAD + b"ok"], [HEAD])
    assert b"".join(head_only.writes) == HEAD + HEAD + b"ok"


async def test_a_response_with_no_length_is_chunked_unless_it_has_no_body():
    stream = await Client(responding(b"a", b"", b"bc", b""), GET).until_closed()
    assert stream.endswith(b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n")
    for line, status in [("HEAD /", 200), ("GET /", 204), ("GET /", 304)]:
        response = await Client(responding(b"", status=status), request(line)).until_closed()
        assert response.endswith(b"date: today\r\n\r\n")


@pytest.mark.parametrize(
    "header",
    [(b"a\r\nb", b"c"), (b"a: b", b"c"), (b"a", b"b\r\nc: d"), (b"a", b"b\n"), (b"a", b"\0")],
)
async def test_a_header_that_could_split_the_response_gives_500(header, caplog):
    response = await Client(responding(b"", headers=[header]), GET).until_closed()
    assert response.startswith(b"HTTP/1.1 500 ") and response.count(b"HTTP/1.1") == 1
    assert "invalid" in caplog.text


@pytest.mark.parametrize("chunks", [[b"abc"], [b"a"], []])
async def test_a_body_that_does_not_match_its_length_closes_the_connection(chunks):
    client = Client(responding(*chunks, headers=SIZED), GET)
    assert (await client.until_closed(), client.lifetime) == (HEAD, 0)


@pytest.mark.parametrize("side", ["client", "app", "server"])
async def test_any_side_can_close_the_connection_and_the_response_says_so(side):
    headers = [*SIZED, (b"connection", b"x, Close")] if side == "app" else SIZED
    data = request("GET /", "Connection: close") if side == "client" else GET
    client = Client(responding(b"ok", headers=headers), data)
    client.state.keep_alive = side != "server"
    assert (await client.until_closed()).lower().count(b"close") == 1
    assert client.lifetime == 0


async def test_nothing_can_be_sent_after_the_response(caplog):
    async def twice(scope, receive, send):
        await OK(scope, receive, send)
        await send({"type": "http.response.body", "body": b"more"})

    assert await Client(twice, GET).until_closed() == HEAD + b"ok"
    assert "out of order" in caplog.text
