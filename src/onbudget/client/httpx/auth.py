"""Run the user's auth again for each attempt, because a signature may be valid only once."""

from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any, TypeAlias

import httpx2

from onbudget.client.httpx.bodies import duplicate, rewind
from onbudget.client.signatures import replace_signature
from onbudget.http.semantics import KEY_HEADER

Flow: TypeAlias = Generator[httpx2.Request, httpx2.Response, None]
AsyncFlow: TypeAlias = AsyncGenerator[httpx2.Request, httpx2.Response]


class RenewableAuth(httpx2.Auth):
    """Wraps the user's auth, for one request.

    A retry closes the auth's flow and starts another, which then gets the response. Two flows are
    never open at once, because one may hold a lock.
    """

    def __init__(self, auth: httpx2.Auth) -> None:
        self._auth = auth
        self._flow: Any = None
        self.signed: httpx2.Request | None = None
        """The user's own request, unlike a redirect or a request for a token."""

    @classmethod
    def around(cls, auth: object) -> "RenewableAuth | None":
        if isinstance(auth, httpx2.Auth):
            return None if type(auth) is httpx2.BasicAuth else cls(auth)
        return cls(httpx2.FunctionAuth(auth)) if callable(auth) else None

    def sync_auth_flow(self, request: httpx2.Request) -> Flow:
        self._begin(request)
        self._flow = self._auth.sync_auth_flow(request)
        try:
            with suppress(StopIteration):
                response = yield self._note(next(self._flow))
                while True:
                    response = yield self._note(self._flow.send(response))
        finally:
            self._flow.close()

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncFlow:
        self._begin(request)
        self._flow = self._auth.async_auth_flow(request)
        try:
            with suppress(StopAsyncIteration):
                response = yield self._note(await anext(self._flow))
                while True:
                    response = yield self._note(await self._flow.asend(response))
        finally:
            await self._flow.aclose()

    def sign_again(self, client: Any, sent: httpx2.Request) -> httpx2.Request:
        self._flow.close()
        self._flow = self._auth.sync_auth_flow(fresh := self._fresh_copy(sent))
        request = next(self._flow)
        while not _same_target(request, fresh):
            response = client._send_single_request(request)
            response.read()
            try:
                request = self._flow.send(response)
            except StopIteration:  # It got no token. The last one may still be good.
                return sent
        return self._merge(sent, request)

    async def asign_again(self, client: Any, sent: httpx2.Request) -> httpx2.Request:
        await self._flow.aclose()
        self._flow = self._auth.async_auth_flow(fresh := self._fresh_copy(sent))
        request = await anext(self._flow)
        while not _same_target(request, fresh):
            try:
                response = await client._send_single_request(request)
                await response.aread()
            except BaseException:
                # Otherwise it would mistake an earlier attempt's response for its token.
                await self._flow.aclose()
                raise
            try:
                request = await self._flow.asend(response)
            except StopAsyncIteration:
                return sent
        return self._merge(sent, request)

    def _begin(self, request: httpx2.Request) -> None:
        self._users_request, self._unsigned = request, duplicate(request)

    def _note(self, request: httpx2.Request) -> httpx2.Request:
        if _same_target(request, self._users_request):
            if self.signed is not None:
                # It answers a challenge, which a new flow will not see. So start from this one.
                self._unsigned = duplicate(request)
            self.signed, self._before_hooks = request, duplicate(request)
            if key := request.headers.get(KEY_HEADER):
                self._unsigned.headers[KEY_HEADER] = key
        return request

    def _fresh_copy(self, sent: httpx2.Request) -> httpx2.Request:
        rewind(sent.stream)  # A signature may cover the body.
        fresh = duplicate(self._unsigned)
        if not isinstance(fresh.stream, httpx2.ByteStream):  # The auth may have read it.
            vars(fresh).update(vars(self._users_request), url=fresh.url, headers=fresh.headers)
        return fresh

    def _merge(self, sent: httpx2.Request, signed: httpx2.Request) -> httpx2.Request:
        """`sent` with the new signature. It keeps what the user's event hooks did to it."""
        old = self._before_hooks
        renewed = duplicate(signed if sent.stream is old.stream else sent)
        renewed.headers, renewed.extensions = sent.headers.copy(), sent.extensions
        if not replace_signature(renewed.headers, old.headers, signed.headers):
            return sent
        renewed.method = sent.method
        renewed.url = signed.url if sent.url == old.url else sent.url
        self._before_hooks = duplicate(signed)
        self.signed = renewed
        return renewed


def _same_target(one: httpx2.Request, other: httpx2.Request) -> bool:
    a, b = one.url, other.url
    return (one.method, a.scheme, a.netloc, a.path) == (other.method, b.scheme, b.netloc, b.path)
