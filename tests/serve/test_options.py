"""The options that `onbudget serve` shares with uvicorn."""

import json
import os
import signal
import socket
import stat
import sys

import httpx2
import pytest
from typer.testing import CliRunner
from websockets.sync.client import connect

from onbudget import ConfigError
from onbudget.cli.main import app as command
from tests.conftest import eventually
from tests.serve.lifecycle_client import APP, ask

SERVE = [sys.executable, "-m", "onbudget", "serve"]
FORWARDED = {"X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": "https"}


def test_a_unix_socket_replaces_a_stale_one_and_keeps_its_keys(spawn, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    path.chmod(0o660)
    server = spawn([*SERVE, APP, "--uds", "s", "--root-path", "/api"]).ready()
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    with httpx2.Client(transport=httpx2.HTTPTransport(uds=str(path)), timeout=30) as client:
        first = client.post("http://x/about", headers={"Idempotency-Key": "k", **FORWARDED}).json()
        assert (first["path"], first["root_path"]) == ("/api/about", "/api")
        assert (first["scheme"], first["client"][0]) == ("https", "192.0.2.7")
        assert "Address already in use" in str(refusal("--uds", path))
        server.signal(signal.SIGHUP)
        server.says("app: ended")
        assert client.post("http://x/about", headers={"Idempotency-Key": "k"}).json() == first
        assert client.get("http://x/readyz").status_code == 200
    server.signal()
    assert server.wait() == 0
    assert not path.exists()


@pytest.mark.parametrize("as_stdin", [False, True])
def test_an_inherited_socket_and_readiness_under_a_root_path(spawn, as_stdin):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        how = {"stdin": sock} if as_stdin else {"pass_fds": [sock.fileno()]}
        flags = ["--fd", "0" if as_stdin else str(sock.fileno()), "--root-path", "/api"]
        server = spawn([*SERVE, APP, *flags], {"ONBUDGET_DRAIN_DELAY": "5m"}, **how).ready()
        assert server.port == sock.getsockname()[1]
    assert ask(server)[0] == 200
    server.signal()
    server.says("Stopping")
    assert ask(server, "/readyz")[0] == 503


def test_two_projects_on_inherited_sockets_do_not_share_keys(spawn, tmp_path):
    answers = []
    for status in (201, 202):
        (folder := tmp_path / str(status)).mkdir()
        (folder / "shop.py").write_text(RELEASE % status)
        with socket.create_server(("127.0.0.1", 0)) as sock:
            server = spawn([*SERVE, "shop:app", "--fd=0"], folder=folder, stdin=sock).ready()
        answers.append(ask(server, method="POST", **{"Idempotency-Key": "k"})[0])
    assert answers == [201, 202]


def test_routes_leave_out_the_script_name_of_a_wsgi_app(serve):
    toml = '[routes."/about"]\nrate = 0.001\nburst = 1'
    server = serve("tests.serve.lifecycle:wsgi", toml=toml, env={"SCRIPT_NAME": "/shop"})
    assert [ask(server, "/shop/about")[0] for _ in range(2)] == [200, 429]


def test_an_env_file_feeds_the_app_and_the_server_and_sighup_reads_it_again(spawn, tmp_path):
    limit = "ONBUDGET_CALLER_RATE=0.001\nONBUDGET_CALLER_BURST=1\n"
    file = tmp_path / ".env"
    file.write_text(f"{limit}COLOUR=red\nWEB_CONCURRENCY=2\nFORWARDED_ALLOW_IPS='127.0.0.1, ::1'")
    server = spawn([*SERVE, APP, "--port=0", "--env-file", ".env"]).ready(2)
    assert ask(server, **FORWARDED)[1]["colour"] == "red"
    assert ask(server, **FORWARDED)[0] == 429
    assert ask(server, **{"X-Forwarded-For": "192.0.2.8"})[0] == 200

    file.write_text("COLOUR=blue\nFORWARDED_ALLOW_IPS=")
    server.signal(signal.SIGHUP)
    server.says("app: ended", 2)
    about = ask(server, **FORWARDED)[1]
    assert (about["colour"], about["scheme"], about["client"][0]) == ("blue", "http", "127.0.0.1")
    assert len(server.workers) == 3


@pytest.mark.parametrize(
    ("flags", "env", "client"),
    [
        ([], {"ONBUDGET_TRUSTED_PROXIES": "10.0.0.0/8"}, "127.0.0.1"),
        (["--forwarded-allow-ips", "*"], {"FORWARDED_ALLOW_IPS": "10.0.0.1"}, "192.0.2.7"),
    ],
)
def test_which_proxies_are_trusted(serve, flags, env, client):
    assert ask(serve(APP, *flags, env=env), **FORWARDED)[1]["client"][0] == client


def test_a_log_config_for_uvicorn_gets_our_logs_too_and_no_query(serve, tmp_path):
    handler = {"class": "logging.StreamHandler", "formatter": "own"}
    config = {
        "version": 1,
        "formatters": {"own": {"format": "<own> %(name)s %(message)s"}},
        "handlers": {"own": handler},
        "loggers": {"uvicorn": {"handlers": ["own"], "level": "INFO"}},
    }
    (tmp_path / "log.yaml").write_text(json.dumps(config))
    server = serve("tests.serve.app:bare", "--log-config", "log.yaml")
    assert "<own> onbudget Serving" in server.log
    assert "<own> uvicorn.error Application startup complete" in server.log
    with connect(server.url.replace("http", "ws") + "/echo?token=secret"):
        server.says('"WebSocket /echo" [accepted]')


RELEASE = """
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": %s, "headers": []})
    await send({"type": "http.response.body"})
"""


def test_reload_follows_code_and_settings_and_waits_out_an_error(serve, tmp_path):
    (tmp_path / "src").mkdir()
    (source := tmp_path / "src" / "shop.py").write_text(RELEASE % "(")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    server = serve("shop:app", "--reload", "--app-dir", "src", env=env, wait=False)
    server.says("Waiting for a file to change")

    def save(file, text):  # In one step, so that it is one change.
        (tmp_path / "draft").write_text(text)
        os.replace(tmp_path / "draft", file)

    keyed = {"method": "POST", "Idempotency-Key": "k"}
    save(source, RELEASE % 201)
    assert ask(server.ready(), **keyed)[0] == 201
    save(source, RELEASE % 202)
    eventually(lambda: ask(server.ready(2))[0] == 202)
    assert ask(server, **keyed)[0] == 201
    save(tmp_path / "onbudget.toml", "[server]\nrate = 0.001\nburst = 1")
    eventually(lambda: ask(server.ready(3))[0] == 429)
    server.signal(signal.SIGINT)
    assert server.wait() == 0


def refusal(*flags):
    error = CliRunner().invoke(command, ["serve", APP, "--port=0", *map(str, flags)]).exception
    assert isinstance(error, ConfigError), error
    return error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--uds s --fd 3", "Give only one"),
        ("--uds file", "it exists, and is not a socket"),
        ("--uds missing/s", "No such file or directory. Change --uds"),
        ("--uds " + "s" * 200, "too long"),
        ("--fd 987", "--fd 987 is not an open socket"),
        ("--app-dir missing", "--app-dir missing is not a folder"),
        ("--root-path /é", "ASCII"),
        ("--env-file missing", "--env-file missing: No such file"),
        ("--env-file file", "WEB_CONCURRENCY = 'many' must be a number"),
        ("--workers 1 --forwarded-allow-ips nginx", "--forwarded-allow-ips has 'nginx'"),
        ("--reload-dir .", "need --reload"),
    ],
)
def test_a_bad_option_names_its_cause(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("WEB_CONCURRENCY=many")
    assert cause in str(refusal(*flags.split()))
    assert "WEB_CONCURRENCY" not in os.environ


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--log-config missing.json --log-level TRACE", "Cannot use missing.json as --log-config"),
        ("--reload --reload-dir missing", "Cannot watch missing"),
    ],
)
def test_a_bad_option_that_uvicorn_reads_names_its_cause(serve, flags, cause):
    server = serve(APP, *flags.split(), wait=False)
    assert server.wait() == 2
    assert cause in server.log and "Traceback" not in server.log
