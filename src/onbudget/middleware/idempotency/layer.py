"""The idempotency layer: a write with a key runs once, and its repeats get its answer."""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from contextlib import closing

from msgspec.structs import replace

from onbudget.config.settings import RequestSettings
from onbudget.http.semantics import KEY_NAME, READS
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send, header
from onbudget.middleware.budget import body_limit
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.callers import Callers
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.idempotency import redirects
from onbudget.middleware.idempotency.binding import UNBOUND, binding
from onbudget.middleware.idempotency.fingerprint import (
    BodyDigest,
    Part,
    changed_parts,
    digest,
    fingerprint,
    is_v1,
    read_key,
    v1_fingerprint,
)
from onbudget.middleware.idempotency.recording import FAILED, RECORDING, Recording
from onbudget.middleware.idempotency.refusals import Refusal
from onbudget.middleware.idempotency.spool import Spool, Spools
from onbudget.middleware.idempotency.stores.keeper import Keeper
from onbudget.middleware.idempotency.stores.protocol import Claim, Record, Response, StoreError
from onbudget.middleware.problems import forbid_retry
from onbudget.middleware.storage.store import Store
from onbudget.retries.keys import DerivedKeys

REPLAYED = (b"idempotent-replayed", b"true")
STORE_PATIENCE = 2.0
LONGEST_WAIT = 60.0
"""For the first request's answer, even on a route with no budget."""


class IdempotencyLayer:
    def __init__(self, app: App, settings: RequestSettings, callers: Callers, store: Store) -> None:
        self._app, self._settings, self._callers, self._store = app, settings, callers, store
        self._spools = Spools(settings.max_keyed_memory)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] in READS or (
            header(scope, KEY_NAME) is None and not scope[CONTEXT].route.settings.require_key
        ):
            return self._app(scope, receive, send)
        return self._keyed(scope, receive, send)

    async def _keyed(self, scope: Scope, receive: Receive, send: Send) -> None:
        if outer := scope.get(RECORDING):
            await outer.hand_over()
        try:
            with closing(Spool(self._spools)) as body:
                response = await self._guard(scope, body, receive, send)
        except Refusal as refusal:
            await refusal.send(scope, send)
            return
        if response is not None:
            await _replay(response, send)

    async def _guard(
        self, scope: Scope, body: Spool, receive: Receive, send: Send
    ) -> Response | None:
        """Run the request, or return the response to replay."""
        values = [value for name, value in scope["headers"] if name == KEY_NAME]
        if (key := read_key(values)) is None:
            raise Refusal("key_malformed" if values else "key_missing")
        with body_limit.suspended(scope):
            content = await _read_body(scope, receive, body, self._settings.max_keyed_request)
        if content is None:
            return None
        keeper = self._store.keeper()
        caller = self._callers.name(scope)
        # If the app names the caller, the key is that caller's own and no header matters.
        bound = binding(scope, key) if caller is None else UNBOUND
        claim = _new_claim(scope, key, caller, fingerprint(scope, content, key, bound))
        bid = _Bid(keeper, claim, scope, body)
        if record := await bid.claim_or_wait():
            return _stored_response(record)
        claim = bid.claim
        app_name = str(self._store.name).encode(errors="surrogatepass")
        lasting = claim.fingerprint
        if bound.session:
            lasting = fingerprint(scope, content, key, bound._replace(session=[]))
        derived = DerivedKeys(digest(app_name, claim.id.encode(), lasting))
        recording = Recording(keeper, claim, self._settings, scope, Spool(self._spools))
        receive = body_limit.enforced(scope, _receive_again(body, receive))
        await recording.run(self._app, receive, send, derived)
        return None


def _new_claim(scope: Scope, key: str, name: str | None, fingerprint: bytes) -> Claim:
    caller = name and digest(name.encode(errors="surrogatepass")).hex()  # It may be a credential.
    return Claim(
        id=f"{caller or ''}:{key}",
        token=secrets.token_hex(12),
        fingerprint=fingerprint,
        rerun=False,
        key=key,
        caller=caller,
        request=f"{scope['method']} {scope['path'][:200]}".encode(errors="replace").decode(),
        started=time.time(),
    )


async def _read_body(scope: Scope, receive: Receive, body: Spool, most: int) -> BodyDigest | None:
    """Fill `body`. `None` if the caller left before it had sent it all."""
    declared = (header(scope, b"content-length") or b"")[:20]
    if declared.isdigit() and int(declared) > most:
        raise Refusal("request_too_large", most)
    content, size = BodyDigest(scope), 0
    while (message := await receive())["type"] != "http.disconnect":
        chunk = message.get("body", b"")
        if (size := size + len(chunk)) > most:
            raise Refusal("request_too_large", most)
        content.update(chunk)
        try:
            await body.append(chunk)
        except OSError:
            raise Refusal("no_room_for_body") from None
        if not message.get("more_body"):
            return content
    return None


def _receive_again(body: Spool, receive: Receive) -> Receive:
    unread = True

    async def receive_again() -> Message:
        nonlocal unread
        if not unread:
            return await receive()
        chunk = await body.take()
        if not (unread := not body.drained):
            body.close()
        return {"type": "http.request", "body": chunk, "more_body": unread}

    return receive_again


class _Bid:
    """One request's tries for its key."""

    def __init__(self, keeper: Keeper, claim: Claim, scope: Scope, body: Spool) -> None:
        self.claim = claim
        self._keeper, self._scope, self._body = keeper, scope, body
        self._v1: bytes | None = None

    async def claim_or_wait(self) -> Record | None:
        """`None` if `claim` now holds the key, or else the record of this same request."""
        budget: Budget = self._scope[CONTEXT].budget
        clock = budget.deadline.clock
        began = clock()
        own = min(budget.deadline.left(), LONGEST_WAIT)
        waits_until = began + _a_little_under(min(own, budget.caller_deadline - began))
        patience = min(_a_little_under(own), STORE_PATIENCE)
        waiting = False
        while True:
            try:
                record = await self._try(waits_until - clock() if waiting else patience)
            except TimeoutError:
                if waiting:
                    raise Refusal("key_in_flight") from None
                self._keeper.report_slow(patience)
                raise Refusal("store_unavailable") from None
            except StoreError:
                raise Refusal("store_unavailable") from None
            if record is None or record.state != "running":
                return record
            waiting = True
            pause = min(max((clock() - began) / 4, 0.005), 0.1)
            await asyncio.sleep(min(pause, waits_until - clock()))
            if clock() + 0.002 >= waits_until:
                raise Refusal("key_in_flight")

    async def _try(self, patience: float) -> Record | None:
        may_take_over = self._scope[CONTEXT].route.settings.transaction
        record = await self._keeper.claim(self.claim, patience)
        while record is not None:
            changed = await self._changed_since(record)
            if record.response and redirects.is_followed(record.response, self._scope, changed):
                # Each hop is a request of its own.
                self.claim = replace(self.claim, id=">" + self.claim.id)
                record = await self._keeper.claim(self.claim, patience)
            elif record.state == "running" and record.answered and changed <= redirects.MAY_CHANGE:
                break  # Its answer may be a redirect to here, which is not stored yet.
            elif changed & {Part.CONTENT, Part.URL}:
                raise Refusal("key_reused", "another method, path, query or body")
            elif changed:
                raise Refusal("key_reused", "other credentials or headers")
            elif record.state == "unknown" and may_take_over:
                may_take_over = False
                # The stores compare fingerprints, and the stored one may be of an older version.
                rerun = replace(self.claim, rerun=True, fingerprint=record.fingerprint)
                record = await self._keeper.claim(rerun, patience)
            else:
                break
        return record

    async def _changed_since(self, record: Record) -> set[Part]:
        if not is_v1(record.fingerprint):
            return changed_parts(self.claim.fingerprint, record.fingerprint)
        key, named = self.claim.key, self.claim.caller is not None
        self._v1 = self._v1 or await self._body.with_whole(
            lambda body: v1_fingerprint(self._scope, body, key, named=named)
        )
        return changed_parts(self._v1, record.fingerprint)


def _a_little_under(seconds: float) -> float:
    return seconds - min(seconds / 10, 0.05)


def _stored_response(record: Record) -> Response:
    if (response := record.response) is None:
        raise Refusal("outcome_unknown")
    if response == FAILED:
        raise Refusal("first_attempt_failed")
    if response.body is None:
        raise Refusal("response_not_kept", response.status)
    return response


async def _replay(response: Response, send: Send) -> None:
    headers = forbid_retry(response.headers) if response.status >= 400 else response.headers
    headers = [*(field for field in headers if field[0] != REPLAYED[0]), REPLAYED]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})
