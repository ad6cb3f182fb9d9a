"""Run the user's auth again for each attempt, because a signature may be valid only once."""

from typing import Any
from weakref import WeakKeyDictionary

import requests
from requests.hooks import default_hooks

from onbudget.client.signatures import replace_signature
from onbudget.http.semantics import KEY_HEADER

# This is not an attribute of the request, because a request is pickled with its response.
_signers: WeakKeyDictionary[requests.PreparedRequest, "Signer"] = WeakKeyDictionary()


class Signer:
    """Wraps the user's auth while a request is prepared, to keep a copy before it is signed."""

    def __init__(self, auth: Any) -> None:
        self._auth = auth

    @staticmethod
    def of(request: requests.PreparedRequest) -> "Signer | None":
        return _signers.get(request) if _signers else None

    def __call__(self, request: requests.PreparedRequest) -> Any:
        _signers[request], self._unsigned = self, request.copy()
        signed = self._auth(request)
        self._signed = signed.copy()
        if key := signed.headers.get(KEY_HEADER):
            self._unsigned.headers[KEY_HEADER] = key
        return signed

    def note_answer(self, request: requests.PreparedRequest) -> None:
        """The auth has made `request` itself, to answer a challenge."""
        if self.signs(request):
            self._signed = request.copy()

    def signs(self, request: requests.PreparedRequest) -> bool:
        """Whether `request` still goes where it was signed for, unlike a redirect."""
        return (request.method, request.url) == (self._signed.method, self._signed.url)

    def sign_again(self, sent: requests.PreparedRequest) -> requests.PreparedRequest:
        """`sent` with a new signature. It keeps what was changed after it was prepared."""
        old, new, renewed = self._signed, self._unsigned.copy(), sent.copy()
        new.hooks = default_hooks()  # The first run has already added the auth's hooks.
        new.prepare_auth(self._auth)
        if not replace_signature(renewed.headers, old.headers, new.headers):
            return sent
        self._signed, renewed.url = new, new.url
        if sent.body is old.body:
            renewed.body = new.body
        return renewed
