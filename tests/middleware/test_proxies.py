"""Whose `X-Forwarded-For` and `X-Forwarded-Proto` are believed, by the app and by the limit."""

import pytest

from onbudget import ConfigError
from onbudget.config.settings import RequestSettings
from onbudget.middleware.callers import Callers, ProxyHeaders

TCP, UNIX = ("127.0.0.1", 80), ("/run/app.sock", None)


async def seen(trusted, peer, *addresses, protos=(), server=TCP, kind="http"):
    async def app(scope, receive, send):
        pass

    headers = [(b"x-forwarded-for", value.encode()) for value in addresses]
    headers += [(b"x-forwarded-proto", value.encode()) for value in protos]
    scope = {"type": kind, "scheme": "unset", "headers": headers, "server": server}
    scope["client"] = peer and (peer, 5000)
    await ProxyHeaders(app, trusted)(scope, None, None)
    return scope


@pytest.mark.parametrize(
    ("trusted", "peer", "forwarded", "client"),
    [
        (None, "127.0.0.1", ["198.51.100.1, 192.0.2.1"], ("192.0.2.1", 0)),
        (None, "::ffff:127.0.0.1", ["192.0.2.1:7"], ("192.0.2.1", 7)),
        (None, "::1", ["[2001:db8::1]:7"], ("2001:db8::1", 7)),
        (None, "10.0.0.1", ["192.0.2.1"], ("10.0.0.1", 5000)),
        ([], "127.0.0.1", ["192.0.2.1"], ("127.0.0.1", 5000)),
        (["10.0.0.0/8"], "127.0.0.1", ["192.0.2.1"], ("127.0.0.1", 5000)),
        (["10.0.0.0/8"], "10.0.0.1", ["198.51.100.1", "192.0.2.1, 10.1.1.1"], ("192.0.2.1", 0)),
        (["*"], "10.0.0.1", ["198.51.100.1, 192.0.2.1"], ("192.0.2.1", 0)),
        (["*", "10.0.0.0/8"], "172.16.0.1", ["192.0.2.1, 10.0.0.1"], ("192.0.2.1", 0)),
        (["*"], "10.0.0.1", ["192.0.2.1, <b>"], ("10.0.0.1", 5000)),
        (["*"], "10.0.0.1", ["fe80::1%<b>"], ("fe80::1", 0)),
        (["*"], "10.0.0.1", [""], ("10.0.0.1", 5000)),
    ],
)
async def test_the_client_that_the_app_sees(trusted, peer, forwarded, client):
    assert (await seen(trusted, peer, *forwarded))["client"] == client


async def test_a_unix_socket_is_local_but_a_tcp_peer_with_no_address_is_not():
    assert (await seen(None, None, "192.0.2.1", server=UNIX))["client"] == ("192.0.2.1", 0)
    assert (await seen(["10.0.0.1"], None, "192.0.2.1", server=UNIX))["client"] is None
    assert (await seen(None, None, "192.0.2.1", server=TCP))["client"] is None


@pytest.mark.parametrize(
    ("peer", "kind", "protos", "scheme"),
    [
        ("127.0.0.1", "http", ["https"], "https"),
        ("127.0.0.1", "http", ["https", "http"], "http"),
        ("127.0.0.1", "http", ["wss"], "https"),
        ("127.0.0.1", "http", ["javascript"], "unset"),
        ("127.0.0.1", "websocket", ["https"], "wss"),
        ("192.0.2.1", "http", ["https"], "unset"),
    ],
)
async def test_the_scheme_that_the_app_sees(peer, kind, protos, scheme):
    assert (await seen(None, peer, protos=protos, kind=kind))["scheme"] == scheme


@pytest.mark.parametrize(
    ("by_server", "by_limit", "caller"),
    [
        (None, (), "127.0.0.1"),
        (None, ("127.0.0.1",), "192.0.2.1"),
        (["127.0.0.1"], (), "192.0.2.1"),
        (["*"], ("*",), "192.0.2.1"),
    ],
)
async def test_the_rate_limit_trusts_only_a_proxy_that_was_listed(by_server, by_limit, caller):
    scope = await seen(by_server, "127.0.0.1", "198.51.100.1, 192.0.2.1")
    assert Callers(RequestSettings(trusted_proxies=by_limit), None).name_or_address(scope) == caller


async def test_a_scheme_that_the_caller_sent_is_hidden_behind_the_proxys_own():
    scope = await seen(None, "127.0.0.1", protos=["https", "http"])
    assert scope["headers"] == [(b"x-forwarded-proto", b"http")]


def test_a_host_name_is_refused_as_a_proxy():
    with pytest.raises(ConfigError, match=r"lb\.internal"):
        ProxyHeaders(None, ["lb.internal"])
