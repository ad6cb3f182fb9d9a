"""Records that onbudget 0.1.0 stored. Its own code made these fingerprints."""

import asyncio
from contextlib import closing

import pytest

from onbudget.middleware.idempotency.stores.protocol import Claim, Response
from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import SqliteKeyStore
from onbudget.middleware.storage.folders import app_folder
from tests.conftest import eventually
from tests.middleware.calls import TRANSACTION, Handler, call
from tests.middleware.idempotency.test_contract import timed

ORDER = "d9ae2a6aa80ce09bfcd873b65731fbf0942517f4216172e95584d592b97df0b7"
FORM = "89226888ad11ead94c1c2abb0beb3a624d4b42f94911d88f5948d17db736f502"
ANNS_ORDER = "d9ae2a6aa80ce09bfcd873b65731fbf05d7c96341bc25459b2048902f8257a19"
OLD_PATH = "7a2bae034249df48d30cbf08cecb422b942517f4216172e95584d592b97df0b7"
ANN = "c60eaec7f623b9fbc656f7258f1386a5"
REQUEST = {"key": "k", "body": b"tea", "headers": {"authorization": "Bearer a"}}
MADE = Response(201, [], b"made by 0.1.0")


@pytest.fixture(params=["embedded", "redis"])
def upgraded(request, guard, name, tmp_path):
    """Gives the middleware, over a store with these records. `None` is a dead process's claim."""
    url = request.getfixturevalue("shared_redis").url if request.param == "redis" else None

    def make(app, records, **options):
        keys = (
            timed(RedisKeyStore, lease=0.01)(url, name)
            if url
            else SqliteKeyStore(app_folder(tmp_path, name))
        )
        with closing(keys):
            for id, (fingerprint, response) in records.items():
                claim = Claim(id, "old", bytes.fromhex(fingerprint), False, "k", None, "POST /", 1)
                keys.acquire(claim)
                if response:
                    keys.finish(claim, response)
                elif url:
                    eventually(keys.unknown_claims)
        return guard(app, store=url or "embedded", name=name, store_dir=str(tmp_path), **options)

    return make


@pytest.mark.parametrize("memory", [1, 1000])
async def test_a_response_is_replayed_to_the_same_request_alone(upgraded, memory):
    app = upgraded(handler := Handler(), {":k": (ORDER, MADE)}, max_keyed_memory=memory)
    assert (await call(app, **REQUEST)).body == MADE.body
    for change in ({"body": b"coffee"}, {"headers": {"authorization": "Bearer b"}}):
        assert (await call(app, **REQUEST | change)).problem == (422, "key_reused")
    assert handler.runs == 0


async def test_the_response_to_a_form_or_a_named_caller_is_replayed(upgraded):
    records = {":k": (FORM, MADE), f"{ANN}:k": (ANNS_ORDER, MADE)}
    app = upgraded(Handler(), records, caller_header="x-account")
    headers = {"cookie": "s=1; AWSALB=x", "content-type": "multipart/form-data; boundary=YYY"}
    form = await call(app, "POST /orders/?a=1", "k", b"--YYY\r\ntea\r\n--YYY--", headers)
    named = await call(app, key="k", body=b"tea", headers={"x-account": "ann"})
    assert form.body == named.body == MADE.body


async def test_each_hop_of_a_redirect_is_replayed(upgraded):
    moved = Response(307, [(b"location", b"/orders")], b"")
    app = upgraded(Handler(), {":k": (OLD_PATH, moved), ">:k": (ORDER, MADE)})
    assert (await call(app, "POST /old", **REQUEST)).status == 307
    assert (await call(app, **REQUEST)).body == MADE.body


async def test_a_dead_claim_is_unknown(upgraded):
    app = upgraded(Handler(), {":k": (ORDER, None)})
    assert (await call(app, **REQUEST)).problem == (500, "outcome_unknown")


async def test_a_transaction_takes_over_from_a_dead_claim_once(upgraded):
    app = upgraded(Handler(), {":k": (ORDER, None)}, routes=TRANSACTION)
    assert (await call(app, **REQUEST | {"body": b"coffee"})).status == 422
    answers = await asyncio.gather(*(call(app, **REQUEST) for _ in range(4)))
    assert [answer.body for answer in answers] == [b"run 1"] * 4
