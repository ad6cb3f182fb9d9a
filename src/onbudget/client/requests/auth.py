"""Run the user's auth again for each attempt, since a signature may be good for one use only."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import requests
from requests.hooks import default_hooks

from onbudget.client.exchange import copy_new_headers

# Not an attribute of the request, which is pickled with its response.
_signers: WeakKeyDictionary[requests.PreparedRequest, "Signer"] = WeakKeyDictionary()


class Signer:
    """Stands in for the user's auth while a request is prepared, to see it before it is signed."""

    def __init__(self, auth: Any) -> None:
        self._auth = auth

    @classmethod
    def put_on(cls, request: requests.Request, sessions_auth: object) -> requests.Request:
        auth: Any = sessions_auth if request.auth is None else request.auth
        if not callable(auth) or auth.__class__ is requests.auth.HTTPBasicAuth:
            return request
        request = copy.copy(request)
        request.auth = cls(auth)
        return request

    @staticmethod
    def of(request: requests.PreparedRequest) -> "Signer | None":
        return _signers.get(request) if _signers else None

    def __call__(self, request: requests.PreparedRequest) -> Any:
        _signers[request], self._unsigned = self, request.copy()
        signed = self._auth(request)
        self._signed_url, self._signed_body = signed.url, signed.body
        return signed

    def signs(self, request: requests.PreparedRequest) -> bool:
        """Whether `request` still goes where it was signed for, unlike a redirect."""
        return (request.method, request.url) == (self._unsigned.method, self._signed_url)

    def sign_again(self, sent: requests.PreparedRequest) -> requests.PreparedRequest:
        """`sent` with a new signature. It keeps what the user changed after preparing it."""
        signed, renewed = self._unsigned.copy(), sent.copy()
        signed.hooks = default_hooks()  # The first run has registered the auth's own.
        if users_body := sent.body is not self._signed_body:
            signed.body = sent.body
        signed.prepare_auth(self._auth)
        copy_new_headers(self._unsigned.headers, signed.headers, renewed.headers)
        renewed.url = self._signed_url = signed.url
        renewed.body = signed.body
        if not users_body:
            self._signed_body = signed.body
        return renewed
