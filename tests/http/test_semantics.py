import math
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbudget.deadlines.headers import read_deadline, write_deadline
from onbudget.http.semantics import retry_after
from onbudget.retries.responses import classify_response

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": " 0.25 "}, 0.25),
        ({"retry-after": formatdate(NOW + 7, usegmt=True)}, 7),
        ({"retry-after": formatdate(NOW + 7)}, 7),
        ({"retry-after": formatdate(NOW - 7, usegmt=True)}, 0),
        ({"retry-after": "86400"}, 86400),
        ({"retry-after": "1", "retry-after-ms": "40"}, 0.04),
        *(({"retry-after": nonsense}, None) for nonsense in ("soon", "-3", "nan", "inf", "")),
    ],
)
def test_retry_after(headers, wait):
    assert retry_after(headers.get, NOW) == wait


@given(st.text())
def test_no_retry_after_is_an_error(text):
    assert (retry_after({"retry-after": text}.get, NOW) or 0) >= 0


@pytest.mark.parametrize(
    ("name", "value", "seconds"),
    [
        (b"request-timeout-ms", b"250", 0.25),
        (b"request-timeout-ms", b"0", 0),
        (b"connect-timeout-ms", b"1500", 1.5),
        (b"grpc-timeout", b"2S", 2),
        (b"grpc-timeout", b"100m", 0.1),
        (b"grpc-timeout", b"1H", 3600),
        (b"grpc-timeout", b"123456789n", math.inf),
        (b"grpc-timeout", b"5", math.inf),
        (b"x-envoy-expected-rq-timeout-ms", b"300", 0.3),
        (b"x-envoy-expected-rq-timeout-ms", b"0", math.inf),
        *((b"request-timeout-ms", bad, math.inf) for bad in (b"-5", b"nan", b"", b"9" * 5000)),
    ],
)
def test_inbound_deadlines(name, value, seconds):
    assert read_deadline(name, value) == pytest.approx(seconds)


def test_the_outbound_deadline_is_rounded_down():
    assert [write_deadline(seconds) for seconds in (0.2999, 0.3, 0.0004)] == [
        "299",
        "300",
        "0",
    ]


def test_which_statuses_are_retried():
    def retried(status, headers=(), keyed=False, sent_before=False):
        facts = {"keyed": keyed, "sent_before": sent_before, "wall_time": NOW}
        return bool(classify_response(status, dict(headers).get, **facts))

    statuses = [404, 408, 409, 429, 500, 501, 502, 503, 504, 505]
    assert [status for status in statuses if retried(status)] == [408, 429, 500, 502, 503, 504]
    assert retried(409, {"retry-after": "1"}, keyed=True)
    assert not retried(409, {"retry-after": "1"})
    assert not retried(409, keyed=True)
    assert retried(409, keyed=True, sent_before=True)
    assert not retried(409, sent_before=True)
    for stored in ({"x-should-retry": "false"}, {"idempotent-replayed": "true"}):
        assert not retried(409, stored, keyed=True, sent_before=True)
