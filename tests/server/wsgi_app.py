"""A WSGI app in two threads, so that two callers would be enough to hold them all."""

import contextvars
import hashlib
import json
import sys

from flask import Flask, Response, request

from onbudget.server.wsgi import bridge

flask = Flask(__name__)
flask.config["MAX_CONTENT_LENGTH"] = 50 * 2**20
user = contextvars.ContextVar("user")
user.set("set at import")
closed = []


@flask.post("/digest")
def digest():
    return hashlib.sha256(request.get_data()).hexdigest()


@flask.post("/large")
def large():
    request.max_content_length = 2**40
    return str(sum(map(len, iter(lambda: request.stream.read(2**20), b""))))


@flask.route("/environ", methods=["GET", "POST"])
@flask.route("/limited")
def environ():
    seen = {key: value for key, value in request.environ.items() if isinstance(value, str)}
    seen |= {"user": user.get(), "closed": closed}
    user.set("an earlier caller")
    return json.dumps(seen)


def piece(number):
    return b"%08d" % number * 1024


@flask.get("/download/<int:pieces>")
def download(pieces):
    return Response(map(piece, range(pieces)), headers={"Content-Length": pieces * 8192})


@flask.route("/endless/<name>", methods=["GET", "POST"])
def endless(name):
    try:
        while True:
            yield piece(0)
    finally:
        closed.append(name)


def plain(environ, start_response):
    """The parts of WSGI that Flask does not use."""
    write = start_response("200 OK", [])
    if environ["PATH_INFO"] == "/plain/changed":
        try:
            raise ValueError
        except ValueError:
            start_response("418 Changed", [], sys.exc_info())
        return [b"second thoughts"]
    write(b"written ")
    if environ["PATH_INFO"] == "/plain/broken":
        raise ValueError("after the response had started")
    return [environ["wsgi.input"].readline(), b"|", *environ["wsgi.input"]]


def both(environ, start_response):
    return (plain if environ["PATH_INFO"].startswith("/plain") else flask)(environ, start_response)


both.config = flask.config
app = bridge(both, 2)
