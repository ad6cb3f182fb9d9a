"""A failed call that a handler does not catch is not a crash of this service."""

import aiohttp
import httpx2
import pytest
import requests
from fastapi import FastAPI, HTTPException

from onbudget import CircuitOpen, DeadlineExceeded, Middleware
from onbudget.errors import status_for
from tests.middleware.calls import call


def from_httpx(status, **headers):
    request = httpx2.Request("GET", "http://stock")
    httpx2.Response(status, headers=headers, request=request).raise_for_status()


def from_requests(status):
    response = requests.Response()
    response.status_code = status
    response.raise_for_status()


def from_aiohttp(status):
    raise aiohttp.ClientResponseError(None, (), status=status)


def from_stripe(status):
    raise type("StripeError", (Exception,), {"http_status": status, "headers": {}})


def caught(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    return raised.value


@pytest.mark.parametrize("library", [from_httpx, from_requests, from_aiohttp, from_stripe])
def test_a_dependencys_status(library):
    statuses = {status: status_for(caught(library, status)) for status in (404, 429, 500, 503, 504)}
    assert statuses == {404: None, 429: 503, 500: None, 503: 503, 504: 504}


def test_an_error_that_wraps_ours_is_ours_and_a_bug_beside_it_is_not():
    def handle(way):
        try:
            raise CircuitOpen
        except CircuitOpen as error:
            if way == "from":
                raise RuntimeError from error
            raise RuntimeError(error if way == "argument" else "a bug")  # noqa: B904

    ways = ("from", "argument", "bug")
    assert [status_for(caught(handle, way)) for way in ways] == [503, 503, None]


def test_a_group_that_is_the_cause_of_its_own_member_ends():
    error = RuntimeError()
    error.__cause__ = ExceptionGroup("", [error])
    assert status_for(error) is None


def test_errors_that_wrap_each_other_end():
    one, other = RuntimeError(), RuntimeError()
    one.__cause__, other.__cause__ = other, one
    assert status_for(one) is None


@pytest.mark.parametrize("inside", [True, False])
async def test_the_wait_is_passed_on_and_the_apps_own_500_stays(inside):
    app = FastAPI()

    @app.get("/limited")
    async def limited():
        from_httpx(429, **{"retry-after": "7"})

    @app.get("/chosen")
    async def chosen():
        raise HTTPException(500) from DeadlineExceeded()

    if inside:
        app.add_middleware(Middleware)
    guarded = app if inside else Middleware(app)
    answer = await call(guarded, "GET /limited")
    assert (answer.problem, answer.headers["retry-after"]) == ((503, "dependency_unavailable"), "7")
    assert (await call(guarded, "GET /chosen")).status == 500
