"""The retries, the backoff and the errors of SDKs, each pointed at a server on loopback."""

import io
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import boto3
import botocore.credentials
import botocore.exceptions
import httpx2
import pytest
import requests
import stripe
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from onbudget import DeadlineExceeded, Middleware, deadline, remaining
from tests.integrations.case import SLOW, run
from tests.integrations.test_web import is_cut, server  # noqa: F401
from tests.integrations.web_server import WebServer
from tests.middleware.asgi import Caller

pytestmark = pytest.mark.usefixtures("instrumented")
# ruff: noqa: F811


@pytest.fixture(scope="module")
def aws():
    session = boto3.Session("fake", "fake", region_name="us-east-1")

    def client(service, url, mode="standard"):
        config = Config(retries={"mode": mode, "max_attempts": 30})
        return session.client(service, endpoint_url=url, config=config)

    return client


@pytest.mark.parametrize("mode", ["legacy", "standard"])
async def test_botocore(aws, server, mode):
    slow = aws("sts", f"{server.url}/drip/chunks", mode)
    with is_cut(botocore.exceptions.ReadTimeoutError, 0.1) as caught:
        slow.get_caller_identity()
    assert len(server.seen) <= 1 and server.url in caught.value.kwargs["endpoint_url"]
    busy = aws("sts", f"{server.url}/busy/0", mode)
    with is_cut(botocore.exceptions.ReadTimeoutError, 0.1):
        busy.get_caller_identity()
    app = Middleware(lambda *_: run(busy.get_caller_identity), budget=0.1)
    assert (await Caller(app)).status == 504


def test_botocores_streamed_body(aws, server):
    body = aws("s3", f"{server.url}/drip/length").get_object(Bucket="abc", Key="k")["Body"]
    with is_cut(botocore.exceptions.ReadTimeoutError):
        body.read()


@pytest.mark.parametrize("path", [f"wait/{SLOW}", "drip/length"])
def test_a_download_ends_in_boto3s_threads(aws, server, tmp_path, path):
    client = aws("s3", f"{server.url}/{path}")
    with is_cut(botocore.exceptions.ReadTimeoutError, 0.2):
        client.download_file("abc", "k", str(tmp_path / "k"))
    assert not list(tmp_path.iterdir()) and len(server.seen) <= 2


def test_a_multipart_upload_that_is_cut_is_aborted(aws, server):
    client, aborts = aws("s3", f"{server.url}/drip/length"), []
    answer = SimpleNamespace(status_code=200), {"UploadId": "1"}
    events = client.meta.events
    events.register("before-call.s3.CreateMultipartUpload", lambda **_: answer)
    events.register(
        "before-call.s3.AbortMultipartUpload", lambda **_: aborts.append(remaining()) or answer
    )
    events.register("before-call.s3.UploadPart", lambda **_: requests.get(client.meta.endpoint_url))
    with is_cut(budget=0.2):
        client.upload_fileobj(io.BytesIO(b"abc"), "abc", "k", Config=TransferConfig(1))
    assert aborts == [None]


def test_botocore_can_clean_up_with_another_operation_at_the_same_url(aws, server):
    client = aws("dynamodb", f"{server.url}/wait/0.2")
    with deadline(0.05):
        with pytest.raises(DeadlineExceeded):
            client.list_tables()
        with pytest.raises(AttributeError):  # It got the answer, which is no JSON object.
            client.describe_limits()


def test_botocores_search_for_credentials_is_not_cut(server):
    class Provider(botocore.credentials.CredentialProvider):
        def load(self):
            return requests.get(f"{server.url}/echo/found").text

    with deadline(0):
        assert botocore.credentials.CredentialResolver([Provider()]).load_credentials() == "found"


@pytest.mark.parametrize("name", ["OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"])
async def test_openai_and_anthropic(server, name):
    package, is_async = import_module(name.removeprefix("Async").lower()), "Async" in name
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(verify=False)

    async def call(path, stream=False):
        url = f"{server.url}/{path}"
        sdk = getattr(package, name)(api_key="fake", base_url=url, max_retries=9, http_client=http)
        resource = sdk.chat.completions if "OpenAI" in name else sdk.messages
        result = resource.create(model="m", max_tokens=1, messages=[], stream=stream)
        return await result if is_async else result

    events = await call("drip/chunks", stream=True)
    with is_cut(package.APITimeoutError):
        [event async for event in events] if is_async else list(events)
    for path, budget in ("drip/length", 0.1), (f"busy/{SLOW}", SLOW / 2):
        server.seen.clear()
        with is_cut(package.APITimeoutError, budget) as caught:
            await call(path)
        assert len(server.seen) <= 1 and path in str(caught.value.request.url)
    app = Middleware(lambda *_: call(f"busy/{SLOW}"), budget=SLOW / 2)
    assert (await Caller(app)).status == 504


@pytest.mark.parametrize("path", ["drip/length", "busy/0"])
async def test_stripe(server, path):
    client = stripe.StripeClient(
        "sk_test_fake", base_addresses={"api": f"{server.url}/{path}"}, max_network_retries=9
    )
    for retrieve in client.v1.balance.retrieve, client.v1.balance.retrieve_async:
        with is_cut(stripe.APIConnectionError, 0.1):
            await run(retrieve)
    assert len(server.seen) <= 2


BESIDE_OTHERS = """
import asyncio, sys, aiohttp, httpx, requests, sentry_sdk, onbudget
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.httpx import HttpxIntegration

spans, provider = [], TracerProvider()
provider.add_span_processor(type("Keep", (SpanProcessor,), {"on_end": spans.append})())

def others():
    sentry_sdk.init(auto_enabling_integrations=False, integrations=[HttpxIntegration()])
    for each in (AioHttpClientInstrumentor, HTTPXClientInstrumentor, RequestsInstrumentor,
                 URLLib3Instrumentor):
        each().instrument(tracer_provider=provider)

for step in (others, onbudget.instrument)[::int(sys.argv[2])]:
    step()

async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await (await session.get(url)).read()

for get in (requests.get, httpx.Client(verify=False).get,
            lambda url: asyncio.run(httpx.AsyncClient(verify=False).get(url)),
            lambda url: asyncio.run(with_aiohttp(url))):
    with onbudget.deadline(20):
        get(sys.argv[1] + "/echo/a")
    assert spans.pop()
    try:
        with onbudget.deadline(0.05):
            get(sys.argv[1] + "/drip/length")
    except onbudget.DeadlineExceeded:
        print("cut")
    spans.clear()
"""


@pytest.mark.parametrize("order", ["1", "-1"])
def test_beside_opentelemetry_and_sentry(order):
    with closing(WebServer()) as server:
        command = [sys.executable, "-c", BESIDE_OTHERS, server.url, order]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["cut"] * 4, result.stderr


def test_libraries_that_are_imported_later_are_hooked_without_a_warning():
    names = "urllib.request, boto3, requests, httpx, aiohttp, stripe, openai, anthropic"
    code = f"import onbudget; onbudget.instrument(); import {names}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
