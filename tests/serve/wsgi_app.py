"""A WSGI app in two threads, so that two callers would be enough to hold them all."""

import contextvars
import hashlib
import io
import itertools
import json
import sys

from flask import Flask, Response, request, send_file

from onbudget.serve.wsgi.bridge import Bridge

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


class Seeking(io.BytesIO):
    def read(self, size):
        assert self.tell() > 0, "A range was read from the start of the file."
        return super().read(size)

    def close(self):
        closed.append("file")


@flask.get("/file")
def file():
    assert "wsgi.file_wrapper" in request.environ
    return send_file(Seeking(b"0123456789"), "text/plain")


@flask.get("/any/<path:rest>")
def anywhere(rest):
    return environ()


def late(environ, start_response):
    """Goes wrong after `start_response`, but before its body."""
    start_response("200 OK", [])
    yield b""
    if environ["QUERY_STRING"] == "text":
        yield "not bytes"
    try:
        raise ValueError
    except ValueError:
        if environ["QUERY_STRING"] == "fails":
            raise
        start_response("500 Oops", [], sys.exc_info())
    yield b"error page"


def stop(environ, start_response):
    next(iter(()))


def framed(environ, start_response):
    """Gives the status in the query, and headers that do not fit its body."""
    headers = [("Transfer-Encoding", "chunked"), ("Content-Length", "3"), ("Date", "never")]
    start_response(environ["QUERY_STRING"] + " Status", headers)
    return itertools.repeat(b"ab")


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
    apps = {"plain": plain, "late": late, "stop": stop, "framed": framed}
    return apps.get(environ["PATH_INFO"].split("/")[1], flask)(environ, start_response)


both.config = flask.config
app = Bridge(both, 2)
