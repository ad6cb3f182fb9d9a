import math

import pytest
from starlette.responses import JSONResponse

import onbudget
from onbudget import ConfigError, Policy
from tests.middleware.asgi import Caller

REFERENCE = """
[server]
budget = "800ms"
rate = 200

[routes."POST /reports"]
budget = "8s"

[routes."GET /events"]
budget = "none"

[dependencies.inventory]
url = "http://127.0.0.1:8081"
timeouts = ["300ms", "300ms"]
backoff = "100ms"
idempotency_keys = true
max_per_host = 20
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, encoding="utf-8"):
        (tmp_path / "onbudget.toml").write_bytes(text.encode(encoding))
        return onbudget.load()

    return load


def test_the_reference_file(load):
    config = load(REFERENCE)
    assert (config.server.budget, config.server.rate, config.server.burst) == (0.8, 200, 400)
    assert [route.budget for route in config.routes.values()] == [8, math.inf]
    assert config.dependencies["inventory"].pool.max_per_host == 20
    for client in (config.client("inventory"), config.async_client("inventory")):
        assert client.policy == Policy(timeouts=[0.3, 0.3], backoff=0.1, idempotency_keys=True)
        assert client.base_url == "http://127.0.0.1:8081"
    with pytest.raises(ConfigError, match="It has: inventory"):
        config.client("stock")


def test_the_defaults(load, monkeypatch):
    server = load("").server
    assert (server.budget, server.overrun, server.shutdown_grace) == (10, 10, 10)
    assert (server.read_header_timeout, server.read_timeout) == (3, 5)
    assert (server.write_timeout, server.idle_timeout) == (10, 75)
    assert (server.rate, server.drain_delay, server.idempotency) == (None, 0, True)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "here")
    assert load("").server.drain_delay == 5


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(REFERENCE.replace("\n", "\r\n"), "utf-8-sig") == load(REFERENCE)
    with pytest.raises(ConfigError, match="must be UTF-8"):
        load(REFERENCE, "utf-16")


@pytest.mark.looptime
async def test_the_middleware_is_made_from_it_and_arguments_override_it(load):
    async def app(scope, receive, send):
        await JSONResponse(onbudget.remaining())(scope, receive, send)

    config = load(REFERENCE)
    guarded = onbudget.Middleware(app, config=config, rate=None)
    assert (await Caller(guarded)).json() == 0.8
    assert (await Caller(guarded, "POST", "/reports")).json() == 8
    assert onbudget.Middleware(app, config=config, rate=5).settings.burst == 10


def test_the_environment_overrides_the_file(load, monkeypatch):
    monkeypatch.setenv("ONBUDGET_BUDGET", "2s")
    monkeypatch.setenv("ONBUDGET_SERVER__RATE", "50")
    monkeypatch.setenv("ONBUDGET_SERVER_IDEMPOTENCY", "false")
    monkeypatch.setenv("ONBUDGET_DEPENDENCIES_INVENTORY_TIMEOUTS", "50ms, 1s")
    config = load(REFERENCE)
    assert (config.server.budget, config.server.burst, config.server.idempotency) == (2, 100, False)
    assert config.dependencies["inventory"].policy.timeouts == (0.05, 1)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ONBUDGET_BUDGET", "800", "ONBUDGET_BUDGET = 800 has no unit"),
        ("ONBUDGET_BUGDET", "1s", "Did you mean ONBUDGET_BUDGET"),
        ("ONBUDGET_PORT", "8000", "ONBUDGET_PORT is not a setting"),
        ("ONBUDGET_STORE_URL", "tcp://192.0.2.1:6379", "ONBUDGET_STORE_URL is not a setting"),
    ],
)
def test_a_bad_variable_is_named(load, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        load("")


@pytest.mark.parametrize("service", ["ONBUDGET", "ONBUDGET_STORE", "ONBUDGET_SERVER_2"])
def test_the_variables_for_a_kubernetes_service_are_not_settings(load, monkeypatch, service):
    without = load("")
    links = {"SERVICE_HOST": "2001:db8::1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP_ALT": "80"}
    links |= {"PORT": "tcp://192.0.2.1:80", "PORT_53_UDP": "udp://192.0.2.1:53"}
    links |= {"PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_PORT": "80", "PORT_80_TCP_ADDR": "192.0.2.1"}
    for name, value in links.items():
        monkeypatch.setenv(f"{service}_{name}", value)
    assert load("") == without


DEPENDENCY = '[dependencies.stock]\nurl = "http://stock"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[server]\nbudget = 800", '[server] budget = 800 has no unit. Write it: "800ms"'),
        ("[server]\nbudget = 800ms", "line 2"),
        ('[server]\nbudget =\xa0"1s"', "no-break space"),
        ("[server]\nbudget = \u201c1s\u201d", "left double quotation mark"),
        ("```toml\n[server]", "backticks"),
        ('[server]\nbudget = "-1s"', "not a duration"),
        ('[server]\nbudget = "1,5s"', "not a duration"),
        ('[server]\nbugdet = "1s"', "Did you mean 'budget'"),
        ('[sever]\nbudget = "1s"', "Did you mean 'server'"),
        ('budget = "1s"', "Put it under [server]"),
        ("server = 1", "must be a table"),
        ('[server]\nrate = "fast"', "[server] rate = 'fast' is not valid"),
        ("[server]\nrate = nan", "[server] rate = nan is not valid"),
        ("[server]\nburst = 5", "without rate"),
        ('[server]\nread_timeout = "0s"', "close every connection"),
        ('[routes]\nbudget = "1s"', "one table for each"),
        ('[routes."reports"]', "is not a route"),
        ('[routes."GET /{a}/{a}"]', "is not a route"),
        ('[server]\nidempotency = false\n[routes."/x"]\nrequire_key = true', "Turn that on"),
        ('[dependencies.stock]\nurl = "stock:80"', "url must be an address"),
        (DEPENDENCY + 'timeouts = "1s"', "must be a list"),
        (DEPENDENCY + 'timeout = "1s"', "Did you mean 'timeouts'"),
        (DEPENDENCY + 'timeouts = ["1s"]\nattempts = 2', "[dependencies.stock] timeouts sets"),
        (
            '[server]\nbudget = "1s"\n' + DEPENDENCY + 'timeouts = ["2s", "1s"]',
            "uses up [server] budget",
        ),
        (DEPENDENCY + 'timeouts = ["2s", "1s"]\ntotal = "1s"', "uses up total"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_gives_the_file_the_key_and_advice(load, text, cause):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith("onbudget.toml: ")
    assert cause in str(caught.value)


def test_a_missing_file():
    with pytest.raises(ConfigError, match=r"nowhere\.toml: cannot be read"):
        onbudget.load("nowhere.toml")


def test_a_middleware_with_no_file_takes_its_store_from_the_environment(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "here")
    monkeypatch.setenv("ONBUDGET_STORE", "embedded")
    monkeypatch.setenv("ONBUDGET_NAME", "deployed")
    settings = onbudget.Middleware(JSONResponse(None), name="written").settings
    assert (settings.store, settings.name) == ("embedded", "written")
