"""Run a write whose key we hold, and store what came of it."""

import asyncio
import math
from contextlib import suppress
from urllib.parse import unquote, urljoin, urlsplit

from onbudget.core.settings import RequestSettings
from onbudget.server.asgi import DO_NOT_RETRY, VISIT, App, Message, Receive, Scope, Send, Visit
from onbudget.server.budget import Budget
from onbudget.stores.keeper import Keeper
from onbudget.stores.protocol import Claim, Response

RECORDING = "onbudget.recording"
_NOTHING_DONE = frozenset({401, 403, 405, 407, 429, 503})
_UNRECORDABLE = ("http.response.pathsend", "http.response.zerocopysend", "http.response.trailers")
_STORE_WAIT = 0.25
"""A response waits this long to be stored first. After that the storing goes on behind it."""
FAILED = Response(500, [], None)
"""The handler raised. Whatever answer that led to was made outside this layer."""


def redirect_target(response: Response, path: str) -> tuple[str, str] | None:
    """The path and query to which a response from `path` sends the same request on."""
    location = dict(response.headers).get(b"location")
    if response.status in (307, 308) and location is not None:
        with suppress(ValueError):
            url = urlsplit(urljoin(path, location.decode("latin-1")))
            return unquote(url.path), url.query
    return None


class Recording:
    def __init__(
        self, keeper: Keeper, claim: Claim, settings: RequestSettings, scope: Scope
    ) -> None:
        self._keeper, self._claim = keeper, claim
        self._settings, self._scope = settings, scope
        self._visit: Visit = scope[VISIT]
        self._budget: Budget = scope[VISIT].budget
        self._head: Response | None = None
        self._length: int | None = None
        self._body = bytearray()
        self._gone_since = math.inf
        self._over = False

    async def run(self, app: App, receive: Receive, send: Send) -> None:
        self._send = send
        scope = self._scope
        scope[RECORDING] = self
        if offered := scope.get("extensions"):
            scope["extensions"] = {k: v for k, v in offered.items() if k not in _UNRECORDABLE}
        outcome = None  # Cancelled in mid-write, unless we learn otherwise.
        try:
            await app(scope, receive, self.send)
            outcome = FAILED
        except Exception:
            outcome = FAILED
            raise
        finally:
            scope.pop(RECORDING, None)
            if not self._over:
                stopped = self._budget.cut_cleanly is not None
                await self._end(self._head or (None if stopped else outcome))

    async def hand_over(self) -> None:
        """A middleware further in has its own store and its own idea of callers. It decides."""
        self._over = True
        await self._keeper.release(self._claim)

    async def send(self, message: Message) -> None:
        if not self._over:
            if message["type"] == "http.response.start":
                message = await self._start(message)
            elif message["type"] == "http.response.body":
                await self._add(message.get("body", b""), message.get("more_body", False))
        try:
            await self._send(message)
        except OSError:  # How some servers say that the caller has gone.
            now = asyncio.get_running_loop().time()
            self._gone_since = min(self._gone_since, now)
            if self._over or now - self._gone_since > self._settings.overrun:
                raise

    async def _start(self, message: Message) -> Message:
        # Copied, since outer middleware changes a message in place.
        headers = [(bytes(name).lower(), bytes(v)) for name, v in message.get("headers", ())]
        self._head = head = Response(message["status"], headers, None)
        if self._frees(head):
            await self._end(head)
            return {**message, "headers": headers}
        if head.status >= 400:
            headers[:] = [
                *(field for field in headers if field[0] != DO_NOT_RETRY[0]),
                DO_NOT_RETRY,
            ]
        length = b"0" if head.status == 204 else dict(headers).get(b"content-length", b"")
        self._length = int(length) if length.isdigit() else None
        await self._add(b"", more=True)
        return {**message, "headers": list(headers)}

    async def _add(self, chunk: bytes, more: bool) -> None:
        """The record is made before the caller has the whole answer, and so can act on it."""
        if self._head is None:
            return
        if len(self._body) + len(chunk) > self._settings.max_keyed_response:
            await self._end(self._head)
            return
        self._body += chunk
        if not more or len(self._body) == self._length:
            await self._end(Response(self._head.status, self._head.headers, bytes(self._body)))

    def _frees(self, response: Response | None) -> bool:
        """Whether the write is known not to have happened."""
        transaction = self._visit.route.settings.transaction
        if response is None:  # A cancellation rolls back, unless a thread went on to commit.
            return transaction and bool(self._budget.cut_cleanly)
        if transaction and response.status >= 400:
            return True
        if self._visit.failed_with is not None:
            return False
        # A redirect to the same URL is a router's, for a slash or for https. Any other may be
        # the handler's, after its work.
        path, query = self._scope["path"], self._scope.get("query_string", b"").decode("latin-1")
        target = redirect_target(response, path)
        to_itself = target and (target[0].rstrip("/"), target[1]) == (path.rstrip("/"), query)
        return bool(to_itself) or response.status in _NOTHING_DONE

    async def _end(self, response: Response | None) -> None:
        self._over = True
        self._body.clear()
        if self._frees(response):
            stored = self._keeper.release(self._claim)
        else:
            stored = self._keeper.finish(self._claim, response)
        left = self._budget.deadline.left()  # A slow store must not make a 504 of an answer.
        await asyncio.wait(
            [stored], timeout=min(_STORE_WAIT, left / 2) if left > 0 else _STORE_WAIT
        )
