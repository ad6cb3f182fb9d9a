"""A client for the app in `lifecycle.py`."""

import json
import subprocess
from contextlib import closing
from http.client import HTTPConnection

APP = "tests.serve.lifecycle:app"


def connect(server):
    """A client that never connects again by itself, and never sends a request twice."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.connect()
    connection.auto_open = False
    return connection


def begin(server, path, method="GET", **headers):
    connection = connect(server)
    connection.request(method, path, headers=headers)
    return connection


def answer(connection):
    response = connection.getresponse()
    body = response.read()
    return response.status, json.loads(body) if body[:1] in b'[{"0123456789' and body else body


def ask(server, path="/about", method="GET", **headers):
    with closing(begin(server, path, method, **headers)) as connection:
        return answer(connection)


def has_ended(pid):
    """An orphan stays a zombie where the first process reaps none."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")
