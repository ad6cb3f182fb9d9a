"""Reduce a signed header to its signer, since the signature is new on every try.

A value that does not name its signer is kept whole, since only its signature identifies it.
"""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

from onbudget.middleware.asgi import HeaderField
from onbudget.middleware.idempotency.headers import name_of, split, values_of, without

_SIGV4 = ({b"credential"}, {b"signature", b"signedheaders"})
_CAVAGE = ({b"keyid", b"username"}, {b"signature", b"created", b"expires", b"headers"})
_HAWK = ({b"id"}, {b"mac", b"ts", b"nonce", b"hash"})
_SCHEMES = {
    b"aws4-hmac-sha256": _SIGV4,
    b"aws4-ecdsa-p256-sha256": _SIGV4,
    b"goog4-hmac-sha256": _SIGV4,
    b"hmac-sha256": _SIGV4,  # Azure's has the same parameters.
    b"signature": _CAVAGE,
    b"hmac": _CAVAGE,
    b"hawk": _HAWK,
    b"mac": _HAWK,
    b"oauth": (
        {b"oauth_consumer_key"},
        {b"oauth_signature", b"oauth_nonce", b"oauth_timestamp", b"oauth_body_hash"},
    ),
    b"digest": (
        {b"username", b"username*"},
        {b"response", b"nonce", b"cnonce", b"nc", b"opaque", b"uri"},
    ),
}
"""For each scheme, the parameters that name the signer, and those that change."""
_SIGV4_DAY = re.compile(rb"/\d{8}/")
_CHANGING_JWT_FIELDS = frozenset({"iat", "exp", "nbf", "jti"})
_LAMBDA_INVOCATION = frozenset(
    {"requestId", "extendedRequestId", "time", "timeEpoch", "requestTime", "requestTimeEpoch"}
    | {"sourceIp", "userAgent", "integrationLatency", "path", "protocol"}
)
# For signatures in a header of their own, as webhooks have.
_SIGNATURE_HEADER = re.compile(rb"(signatures?|hmac|-sign?)(-(sha)?-?\d+|-v\d|-ed25519)?$")
_TIME_HEADER = re.compile(
    rb"(^date|timestamp|nonce|-ts|(request|signature|transmission)-(time|date))$"
)
_KEY_ID_HEADER = re.compile(rb"^authorization$|(api|access|app)-?key(-?id)?$|(key|client)-?id$")
_SIGNER = frozenset(b"keyid key_id kid u user username".split())
_TIME = frozenset(b"t ts timestamp created expires nonce".split())
_CHANGING = _TIME | frozenset(b"signature sig s v0 v1 v2 h1 sha256 hmac mac headers".split())


def _parameters(value: bytes, signer: set[bytes], changing: set[bytes]) -> bytes:
    items = split(value, b",&")
    return b",".join(sorted(without(items, changing))) if values_of(items, signer) else value


def _authorization(value: bytes) -> bytes:
    """A bearer token is kept whole, even a JWT. Anybody could write its claims."""
    scheme, _, rest = value.partition(b" ")
    rule = _SCHEMES.get(scheme.lower())
    if rule is None or b"PLAINTEXT" in rest:  # That OAuth "signature" is the secret itself.
        return value
    kept = _parameters(rest, *rule)
    return scheme + b" " + (_SIGV4_DAY.sub(b"/", kept, 1) if rule is _SIGV4 else kept)


def _client_certificates(value: bytes) -> bytes:
    """Each replica of a workload has its own certificate, and a mesh renews them often."""
    hops = []
    for hop in split(value, b","):
        items = split(hop, b";")
        if values_of(items, {b"uri", b"dns", b"subject"}):
            items = without(items, {b"hash", b"cert", b"chain"})
        hops.append(b";".join(items))
    return b",".join(hops)


def _signature_input(value: bytes) -> bytes:
    return b";".join(without(split(value, b",;"), {b"created", b"expires", b"nonce"}))


def _token_part(token: bytes, index: int) -> dict[str, Any]:
    part = json.loads(base64.urlsafe_b64decode(token.split(b".", 2)[index] + b"=="))
    return part if isinstance(part, dict) else {}


def _gateway_token(value: bytes) -> bytes:
    claims = _token_part(value, 1)
    if not (claims.get("sub") or claims.get("email") or claims.get("common_name")):
        return value
    return _canonical({name: claims[name] for name in claims.keys() - _CHANGING_JWT_FIELDS})


def _proof_of_possession(value: bytes) -> bytes:
    key = _token_part(value, 0).get("jwk")
    return _canonical(key) if key else value


def _lambda_request(value: bytes) -> bytes:
    def stable(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: fields[name] for name in fields.keys() - _LAMBDA_INVOCATION}

    return _canonical(json.loads(value, object_hook=stable))


def _canonical(data: object) -> bytes:
    return json.dumps(data, sort_keys=True).encode()


_REDUCERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"authorization": _authorization,
    b"proxy-authorization": _authorization,
    b"x-forwarded-client-cert": _client_certificates,
    b"signature-input": _signature_input,
    b"dpop": _proof_of_possession,
    b"x-amzn-request-context": _lambda_request,
    # A gateway sets these once it has checked the caller, and overwrites what the caller sent.
    b"cf-access-jwt-assertion": _gateway_token,
    b"teleport-jwt-assertion": _gateway_token,
    b"x-amzn-oidc-data": _gateway_token,
    b"x-goog-iap-jwt-assertion": _gateway_token,
    b"x-jwt-assertion": _gateway_token,
    b"x-pomerium-jwt-assertion": _gateway_token,
}


def without_signatures(headers: list[HeaderField], *, random_key: bool) -> list[HeaderField]:
    """The headers, without the parts that a signer or a gateway makes again for each try."""
    if any(_SIGNATURE_HEADER.search(name) for name, _ in headers):
        # A key id in another header may belong to a gateway or a whole app, while each user has
        # their own secret. Then it is safe to ignore the signature only if the key is random.
        trusted = random_key and any(map(_is_key_id, headers)) and any(map(_has_time, headers))
        tied = _inputs_name_their_keys(headers)
        headers = [
            (name, _signature(value, trusted or (tied and name == b"signature")))
            if _SIGNATURE_HEADER.search(name)
            else (name, value)
            for name, value in headers
            if not _TIME_HEADER.search(name)
        ]
    return [(name, _reduced(name, value)) for name, value in headers]


def _signature(value: bytes, signer_is_elsewhere: bool) -> bytes:
    items = split(value, b",;")
    if values_of(items, _SIGNER) or (signer_is_elsewhere and values_of(items, _TIME)):
        return b",".join(sorted(without(items, _CHANGING), key=name_of))
    return b"" if signer_is_elsewhere else value


def _inputs_name_their_keys(headers: list[HeaderField]) -> bool:
    """In RFC 9421, `Signature-Input` has an entry for each signature in `Signature`."""
    entries = split(b",".join(v for name, v in headers if name == b"signature-input"), b",")
    return bool(entries) and all(values_of(split(entry, b";"), {b"keyid"}) for entry in entries)


def _is_key_id(field: HeaderField) -> bool:
    name, value = field
    # Linkerd's header names the last hop, which is often one gateway for all callers.
    return bool(value and _KEY_ID_HEADER.search(name)) and name != b"l5d-client-id"


def _has_time(field: HeaderField) -> bool:
    """With no time or nonce, a repeat has the same signature. So it can be compared."""
    name, value = field
    if _SIGNATURE_HEADER.search(name):
        return bool(values_of(split(value, b",;"), _TIME))
    return bool(_TIME_HEADER.search(name))


def _reduced(name: bytes, value: bytes) -> bytes:
    try:
        return reduce(value) if (reduce := _REDUCERS.get(name)) else value
    except (ValueError, IndexError, RecursionError):  # It is malformed, or nested too deeply.
        return value
