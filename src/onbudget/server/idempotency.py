"""The idempotency layer: a write with a key runs once, and its repeats get its answer."""

import asyncio
import secrets
import time
from collections.abc import Awaitable

from msgspec.structs import replace

from onbudget.core.settings import RequestSettings
from onbudget.core.wire import KEY_NAME, READS
from onbudget.server.asgi import (
    DO_NOT_RETRY,
    VISIT,
    App,
    Message,
    Receive,
    Scope,
    Send,
    header,
    send_problem,
)
from onbudget.server.budget import Budget
from onbudget.server.callers import Callers
from onbudget.server.fingerprint import (
    LONGEST_KEY,
    digest,
    fingerprint,
    read_key,
    same_request,
)
from onbudget.server.recording import FAILED, RECORDING, Recording, redirect_target
from onbudget.stores.keeper import Keeper
from onbudget.stores.protocol import Claim, Record, StoreError
from onbudget.stores.store import Store

REPLAYED = (b"idempotent-replayed", b"true")
STORE_PATIENCE = 2.0
LONGEST_WAIT = 60.0
"""For the first request's answer, even on a route with no budget."""

_PROBLEMS = {
    "key_missing": (400, "This request needs an Idempotency-Key header."),
    "key_malformed": (
        400,
        f"Send one Idempotency-Key of 1 to {LONGEST_KEY} printable ASCII characters.",
    ),
    "key_in_flight": (409, "The first request with this Idempotency-Key is still running."),
    "response_not_kept": (
        410,
        "The request with this Idempotency-Key ran, and was answered with status {}. That response "
        "was too large to keep, or broke off. The request has not been run again.",
    ),
    "request_too_large": (413, "A request with an Idempotency-Key may have {} bytes at most."),
    "key_reused": (422, "This Idempotency-Key was used {}. Use a new key for a new request."),
    "first_attempt_failed": (
        500,
        "The request with this Idempotency-Key failed, and may have done part of its work. It has "
        "not been run again.",
    ),
    "outcome_unknown": (
        500,
        "The request with this Idempotency-Key was interrupted, and it is unknown whether it took "
        "effect. It has not been run again.",
    ),
    "store_unavailable": (503, "The Idempotency-Key cannot be recorded, so nothing was done."),
}


class _Refusal(Exception):
    """Its arguments are a key of `_PROBLEMS`, and what fills the gap in that one's text."""

    async def send(self, scope: Scope, send: Send) -> None:
        reason, *facts = self.args
        status, detail = _PROBLEMS[reason]
        await send_problem(
            scope,
            send,
            status,
            reason,
            detail.format(*facts),
            retry_after=0.05 if status == 409 else None,
            headers=[DO_NOT_RETRY] if status in (410, 500) else [],
        )


class IdempotencyLayer:
    def __init__(self, app: App, settings: RequestSettings, callers: Callers, store: Store) -> None:
        self._app, self._settings, self._callers, self._store = app, settings, callers, store

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] in READS or (
            header(scope, KEY_NAME) is None and not scope[VISIT].route.settings.require_key
        ):
            return self._app(scope, receive, send)
        return self._keyed(scope, receive, send)

    async def _keyed(self, scope: Scope, receive: Receive, send: Send) -> None:
        if outer := scope.get(RECORDING):
            await outer.hand_over()
        try:
            await self._guard(scope, receive, send)
        except _Refusal as refusal:
            await refusal.send(scope, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        values = [value for name, value in scope["headers"] if name == KEY_NAME]
        if (key := read_key(values)) is None:
            raise _Refusal("key_malformed" if values else "key_missing")
        body = await _read_body(scope, receive, self._settings.max_keyed_request)
        if body is None:
            return
        keeper = self._store.keeper()
        claim, record = await _claim_or_wait(keeper, self._claim(scope, key, body), scope)
        if record is not None:
            await _replay(claim, record, send)
            return

        unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await Recording(keeper, claim, self._settings, scope).run(self._app, receive_again, send)

    def _claim(self, scope: Scope, key: str, body: bytes) -> Claim:
        name = self._callers.name(scope)  # It may be a credential, so only its hash is kept.
        caller = name and digest(name.encode(errors="surrogatepass")).hex()
        return Claim(
            id=f"{caller or ''}:{key}",
            token=secrets.token_hex(12),
            fingerprint=fingerprint(scope, body, key, named=name is not None),
            rerun=scope[VISIT].route.settings.transaction,
            key=key,
            caller=caller,
            request=f"{scope['method']} {scope['path'][:200]}".encode(errors="replace").decode(),
            started=time.time(),
        )


async def _read_body(scope: Scope, receive: Receive, most: int) -> bytes | None:
    """`None` if the caller left before it had sent it all."""
    declared = (header(scope, b"content-length") or b"")[:20]
    too_large = declared.isdigit() and int(declared) > most
    body = bytearray()
    while not too_large:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        too_large = len(body) > most
        if not (too_large or message.get("more_body")):
            return bytes(body)
    raise _Refusal("request_too_large", most)


async def _claim_or_wait(keeper: Keeper, claim: Claim, scope: Scope) -> tuple[Claim, Record | None]:
    """The claim, with `None` if it now holds the key, or else with the record that answers it."""
    budget: Budget = scope[VISIT].budget
    clock = budget.deadline.clock
    began = clock()
    own = min(budget.deadline.left(), LONGEST_WAIT)
    waits_until = began + _a_little_under(min(own, budget.callers_end - began))
    patience = min(_a_little_under(own), STORE_PATIENCE)
    waiting = False
    while True:
        try:
            record = await keeper.claim(claim, waits_until - clock() if waiting else patience)
        except TimeoutError:
            if waiting:
                raise _Refusal("key_in_flight") from None
            keeper.report_slow(patience)
            raise _Refusal("store_unavailable") from None
        except StoreError:
            raise _Refusal("store_unavailable") from None
        if record is None:
            return claim, None
        if record.fingerprint != claim.fingerprint:
            if not _follows_redirect(claim, record, scope):
                return claim, record
            claim = replace(claim, id=">" + claim.id)  # Each hop is a request of its own.
        elif record.state != "running":
            return claim, record
        else:
            waiting = True
            pause = min(max((clock() - began) / 4, 0.005), 0.1)
            await asyncio.sleep(min(pause, waits_until - clock()))
            if clock() + 0.002 >= waits_until:
                raise _Refusal("key_in_flight")


def _a_little_under(seconds: float) -> float:
    return seconds - min(seconds / 10, 0.05)


def _follows_redirect(claim: Claim, record: Record, scope: Scope) -> bool:
    # The same request under other credentials is a repeat, wherever its answer points.
    if record.response is None or same_request(claim.fingerprint, record.fingerprint):
        return False
    path: str = scope["path"]
    target = redirect_target(record.response, path)
    return target is not None and target[0] == path


async def _replay(claim: Claim, record: Record, send: Send) -> None:
    if record.fingerprint != claim.fingerprint:
        if same_request(claim.fingerprint, record.fingerprint):
            raise _Refusal("key_reused", "under other credentials")
        raise _Refusal("key_reused", "with another method, path, query or body")
    if (response := record.response) is None:
        raise _Refusal("outcome_unknown")
    if response == FAILED:
        raise _Refusal("first_attempt_failed")
    if response.body is None:
        raise _Refusal("response_not_kept", response.status)
    headers = [*(field for field in response.headers if field[0] != REPLAYED[0]), REPLAYED]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})
