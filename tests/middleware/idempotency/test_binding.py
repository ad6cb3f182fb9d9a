"""Nobody gets another's response, and a true repeat gets its own."""

import base64
import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbudget.middleware.idempotency.fingerprint import BodyDigest, binding
from tests.middleware.calls import RANDOM_KEY, Handler, call

NATURAL_KEY = "invoice-2026-12"


def jwt(claims, signature="sig", **head):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in (head, claims))
    return b".".join(parts).decode().replace("=", "") + "." + signature


def filled(template):
    """Headers for a caller's try. In a template, WHO is the caller and TRY is the try."""
    return lambda who, n: {
        name: value.replace("WHO", who).replace("TRY", str(n)) for name, value in template.items()
    }


SIGNERS = {
    "mesh": filled({"x-forwarded-client-cert": 'By=a;Hash=TRY;Cert="TRY";Subject="";URI=s://WHO'}),
    "two meshes": filled({"x-forwarded-client-cert": 'Hash=WHO,Hash=TRY;Subject="O=a,CN=b;c"'}),
    "balancer": filled({"cookie": "AWSALB=TRY; session=WHO; ARRAffinity=TRY; _ga_X1=TRY"}),
    "balancer's login": filled({"cookie": "AWSALBCORS=TRY; AWSELBAuthSessionCookie-0=WHO"}),
    "joined cookies": filled({"cookie": "__cf_bm=TRY; AWSALB=x, session=WHO"}),
    "sigv4": filled(
        {
            "authorization": "AWS4-HMAC-SHA256 Credential=WHO/2026120TRY/eu/api/aws4_request, "
            "SignedHeaders=host;x-amz-date, Signature=TRY",
            "x-amz-date": "TRY",
        }
    ),
    "rfc 9421": filled(
        {
            "signature-input": 'a=("@path" "x";sf);created=TRY;keyid="WHO";nonce="TRY"',
            "signature": "a=:TRY==:",
        }
    ),
    "cavage": filled({"signature": 'keyId="WHO",created=TRY,signature="TRY"', "date": "TRY"}),
    "cavage scheme": filled({"authorization": 'Signature keyId="WHO",signature="TRY"'}),
    "oauth 1": filled(
        {
            "authorization": 'OAuth oauth_consumer_key="app", oauth_token="WHO", '
            'oauth_nonce="TRY", oauth_timestamp="TRY", oauth_signature="TRY"'
        }
    ),
    "digest": filled({"authorization": 'Digest username="WHO", nonce="TRY", response="TRY"'}),
    "hawk": filled({"authorization": 'Hawk id="WHO", ts="TRY", nonce="TRY", mac="TRY"'}),
    "azure": filled(
        {"authorization": "HMAC-SHA256 Credential=WHO&SignedHeaders=host&Signature=TRY"}
    ),
    "signer in its signature": filled(
        {"authorization": "Bearer gateway", "x-signature": "u=WHO,t=TRY,v1=TRY"}
    ),
    "dpop": lambda who, n: {"dpop": jwt({"jti": n}, str(n), jwk={"x": who})},
    "gateway": lambda who, n: {"x-goog-iap-jwt-assertion": jwt({"sub": who, "iat": n}, str(n))},
    "gateway's tenant": lambda who, n: {
        "x-amzn-oidc-data": jwt({"sub": "1", "tenant": who, "exp": n}, str(n), exp=n)
    },
}
KEY_IDS_ELSEWHERE = {
    "hmac": filled(
        {"x-api-key": "WHO", "x-auth-timestamp": "TRY", "x-nonce": "TRY", "x-signature": "TRY"}
    ),
    "webhook": filled({"authorization": "Basic WHO", "shop-signature": "t=TRY,v1=TRY"}),
    "signer beside its signature": filled(
        {"x-api-key": "app", "x-signature-user": "WHO", "x-signature": "t=TRY,v1=TRY"}
    ),
    "unknown parameter": filled({"x-client-id": "ios", "x-signature": "by=WHO,t=TRY,v1=TRY"}),
}
ROUTERS = {
    "forwarded": filled({"forwarded": 'for="[::TRY]";host=WHO.example;proto=https;sig=TRY'}),
    "baggage": filled({"baggage": "sentry-trace_id=TRY, tenant=WHO,app.request_id=TRY"}),
    "lambda": filled({"x-amzn-request-context": '{"requestId":TRY,"authorizer":{"id":"WHO"}}'}),
}


async def outcomes(guard, key, *tries):
    app = guard(Handler())
    answers = [await call(app, key=key, headers=headers) for headers in tries]
    assert [answer.status == 201 and not answer.replayed for answer in answers].count(True) == 1
    return [answer.status for answer in answers[1:]]


@pytest.mark.parametrize("key", [NATURAL_KEY, RANDOM_KEY])
@pytest.mark.parametrize("signer", SIGNERS)
async def test_a_signer_may_sign_again_but_not_change(guard, key, signer):
    sign = SIGNERS[signer]
    assert await outcomes(guard, key, sign("ann", 1), sign("ann", 2), sign("bob", 1)) == [201, 422]


@pytest.mark.parametrize(("key", "repeat"), [(NATURAL_KEY, 422), (RANDOM_KEY, 201)])
@pytest.mark.parametrize("signer", KEY_IDS_ELSEWHERE)
async def test_a_signature_with_no_signer_may_change_only_with_a_random_key(
    guard, key, repeat, signer
):
    sign = KEY_IDS_ELSEWHERE[signer]
    tries = [sign("ann", 1), sign("ann", 2), sign("bob", 1), sign("ann", 1)]
    assert await outcomes(guard, key, *tries) == [repeat, 422, 201]


@pytest.mark.parametrize("router", ROUTERS)
async def test_the_tenant_counts_in_a_header_that_also_changes(guard, router):
    tries = [ROUTERS[router](*fields) for fields in [("ann", 1), ("ann", 2), ("bob", 1)]]
    assert await outcomes(guard, NATURAL_KEY, *tries) == [201, 422]


@pytest.mark.parametrize(
    "headers",
    [
        filled({"x-forwarded-client-cert": 'By=spiffe://orders;Hash=WHO;Subject=""'}),
        filled({"shop-signature": "t=1,v1=WHO", "cookie": "lang=en", "l5d-client-id": "ingress"}),
        filled({"x-signature": "WHO", "x-api-key": "shared"}),  # It has no time, so it repeats.
        filled({"signature-input": "a=();created=1", "signature": "a=:WHO:"}),
        filled({"signature-input": 'a=();keyid="gateway", b=()', "signature": "a=:1:, b=:WHO:"}),
        filled({"authorization": 'Signature signature="WHO"'}),
        filled(
            {
                "authorization": 'OAuth oauth_consumer_key="app", oauth_signature="WHO", '
                'oauth_signature_method="PLAINTEXT"'
            }
        ),
        lambda who, _: {"authorization": "Bearer " + jwt({"sub": "ann"}, who)},
        lambda who, _: {"cf-access-jwt-assertion": jwt({"iat": 1}, who)},
    ],
)
async def test_a_signature_counts_if_it_may_be_all_that_tells_callers_apart(guard, headers):
    assert await outcomes(guard, RANDOM_KEY, headers("ann", 1), headers("bob", 1)) == [422]


IDENTITIES = """x-account-id x-ms-client-principal-name x-ms-client-principal x-org openai-project
    x-customer x-client-id l5d-client-id x-forwarded-user cf-access-client-id x-amzn-oidc-identity
    x-goog-authenticated-user-id cloudfront-viewer-cert-subject x-appengine-user-id"""
OTHERS = """host x-forwarded-host x-envoy-original-host x-envoy-original-path x-forwarded-prefix
    x-envoy-downstream-service-cluster cf-worker origin x-brand accept-language content-type"""


@pytest.mark.parametrize(
    ("key", "names"), [(NATURAL_KEY, f"{IDENTITIES} {OTHERS}"), (RANDOM_KEY, IDENTITIES)]
)
async def test_tenants_that_differ_in_one_header_share_nothing(guard, key, names):
    same = dict.fromkeys(names.split(), "a")
    others = [same | {name: "b"} for name in same]
    assert await outcomes(guard, key, same, *others, same) == [422] * len(others) + [201]


TRANSPORT = """traceparent tracestate x-request-id x-b3-spanid x-datadog-trace-id sentry-trace
    x-amzn-trace-id x-amz-cf-id cf-ray cf-connecting-ip x-forwarded-for x-real-ip via date
    x-envoy-attempt-count x-envoy-upstream-rq-timeout-ms x-stainless-retry-count amz-sdk-request
    x-azure-ref x-arr-log-id x-client-port x-cloud-trace-context fly-request-id x-vercel-id
    x-vercel-proxy-signature x-request-start fastly-ff user-agent accept-encoding postman-token
    request-timeout-ms x-ms-client-request-id connection x-customer-request-id
    x-partner-correlation-id x-client-user-agent x-user-ip x-ssl-session-id"""


@pytest.mark.parametrize("key", [NATURAL_KEY, RANDOM_KEY])
async def test_what_proxies_and_sdks_add_to_each_try_does_not_count(guard, key):
    names = TRANSPORT.split()
    tries = [dict.fromkeys(names, "5000"), dict.fromkeys(names, "6000"), {"cookie": "AWSALB=1"}]
    assert await outcomes(guard, key, *tries) == [201, 201]


@pytest.mark.parametrize(
    ("hosts", "status"),
    [
        (["10.0.0.1:8000", "10.0.0.2:8001", "[::1]:8000", "localhost:8000"], 201),
        (["shop.example", "SHOP.example:443"], 201),
        (["shop.example", "shop.example:8443", "10.0.0.1", "10.0.0.1.example"], 422),
    ],
)
async def test_a_host_counts_unless_it_is_a_replicas_address(guard, hosts, status):
    assert set(await outcomes(guard, NATURAL_KEY, *({"host": h} for h in hosts))) == {status}


@pytest.mark.parametrize(
    ("key", "status"),
    [
        (RANDOM_KEY.upper(), 201),
        (f"stainless-python-retry-{RANDOM_KEY}", 201),
        ("01936b0e-7c1a-7d2e-8f3b-5a6c7d8e9f00", 201),
        (f"{RANDOM_KEY}-2026-12", 422),
        (f"renew-plan-{RANDOM_KEY}", 422),
        (RANDOM_KEY.replace("-", ""), 422),
        (str(uuid.uuid5(uuid.NAMESPACE_URL, "invoice")), 422),
        (str(uuid.uuid3(uuid.NAMESPACE_URL, "invoice")), 422),
    ],
)
async def test_only_a_random_key_may_vary_an_unknown_header(guard, key, status):
    assert await outcomes(guard, key, {"x-try": "1"}, {"x-try": "2"}) == [status]


async def test_order_counts_only_among_the_values_of_one_name(guard):
    first, shuffled, swapped = (
        [("x-a", "1"), ("x-a", "2"), ("cookie", "a=1; b=2")],
        [("cookie", "b=2"), ("x-a", "1"), ("cookie", "a=1"), ("x-a", "2")],
        [("x-a", "2"), ("x-a", "1"), ("cookie", "a=1; b=2")],
    )
    assert await outcomes(guard, NATURAL_KEY, first, shuffled, swapped) == [201, 422]


async def test_a_422_warns_of_the_first_request_and_advises_no_new_key(guard):
    app = guard(Handler())
    await call(app, key="k")
    for change in ({"headers": {"x-brand": "b"}}, {"body": b"other"}):
        refusal = (await call(app, key="k", **change)).body
        assert b"may have taken effect" in refusal
        assert b"new key" not in refusal


MAKERS = SIGNERS | KEY_IDS_ELSEWHERE | ROUTERS
PARSED = sorted({name for make in MAKERS.values() for name in make("a", 1)})
PIECES = [b'"', b"\\", b",", b";", b"=", b".", b" ", b"\xff", b"[", b"{", b"e30", b"Digest "]


@given(st.sampled_from([*PARSED, "host", "content-type"]), st.lists(st.sampled_from(PIECES)))
def test_no_malformed_header_hides_the_next_one(name, pieces):
    def bound(who):
        headers = [(name.encode(), b"".join(pieces)), (b"x-brand", who)]
        return binding({"headers": headers}, NATURAL_KEY)

    assert bound(b"a") == bound(b"a") != bound(b"b")


@pytest.mark.parametrize("piece", [*PIECES, b'"\\', b'a="'])
def test_huge_headers_are_read(piece):
    value = piece * 20_000
    nested = b"e30." + base64.urlsafe_b64encode(value) + b".x"
    headers = [(name.encode(), text) for name in PARSED for text in (value, nested)]
    assert binding({"headers": headers}, NATURAL_KEY).caller


def digest_of(parts, boundary, cuts=()):
    digest = BodyDigest({"headers": [(b"content-type", b"multipart/a; boundary=" + boundary)]})
    body, cuts = boundary.join(parts), [0, *sorted(cuts), None]
    for index in range(len(cuts) - 1):
        digest.update(body[cuts[index] : cuts[index + 1]])
    return digest.result()


forms = st.lists(st.text("ab", max_size=3).map(str.encode), min_size=1, max_size=4)


@given(forms, forms, st.lists(st.integers(0, 25)))
def test_a_forms_digest_follows_its_parts_and_not_its_boundary_or_chunks(one, other, cuts):
    assert digest_of(one, b"aXYZ", cuts) == digest_of(one, b"Q")
    assert (digest_of(one, b"aXYZ", cuts) == digest_of(other, b"aXYZ")) == (one == other)
