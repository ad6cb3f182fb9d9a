"""Deadlines for blocking sockets: no operation may take longer than the current attempt has."""

import ipaddress
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from onbudget.client.current import best_first, current_attempt, note_address, note_unreachable
from onbudget.retries.policy import DEFAULT_OPENING_TIMEOUT

T = TypeVar("T")

read_due = ContextVar[float | None]("onbudget.read_due", default=None)
"""While the user waits for a chunk of a stream, the time at which that wait must end."""


def capped_timeout(timeout: float | None, expired: type[Exception] = TimeoutError) -> float | None:
    """`timeout`, or less if the attempt is due sooner. Raises `expired` if it is cut now."""
    if (current := current_attempt.get()) is None:
        return timeout
    call, attempt = current
    now = call.clock()
    if attempt.is_due(now) and call.prepare_cut(attempt, now):
        raise expired("timed out")
    due = attempt.next_check(now) if attempt.phase == "headers" else attempt.at
    left = min(due - now, attempt.content_due - now, math.inf if timeout is None else timeout)
    return None if left == math.inf else left


def wait_with_deadline(
    wait: Callable[[float | None], T], timeout: float | None, expired: type[Exception]
) -> T:
    """Call `wait` with a capped timeout, and again if the attempt then turns out not to be cut."""
    if (due := read_due.get()) is not None:
        timeout = min(due - time.monotonic(), math.inf if timeout is None else timeout)
        if timeout <= 0:
            raise expired("timed out")
    while True:
        allowed = capped_timeout(timeout, expired)
        try:
            return wait(allowed)
        except expired:
            if allowed == timeout:
                raise


def take(source: queue.SimpleQueue[T], timeout: float | None = None) -> T:
    try:
        return wait_with_deadline(partial(source.get, True), timeout, queue.Empty)
    except queue.Empty:
        raise TimeoutError("timed out") from None


def small_chunks(data: bytes) -> Iterator[bytes]:
    """A write's timeout restarts whenever the server takes a few bytes, so write small chunks."""
    return (data[start : start + 16384] for start in range(0, len(data), 16384))


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start something that cannot be interrupted, in a thread that we can abandon."""
    job: Future[T] = Future()

    def run() -> None:
        try:
            job.set_result(work())
        except BaseException as error:
            job.set_exception(error)

    threading.Thread(target=run, name="onbudget-dns", daemon=True).start()
    return job


def _resolve(host: str, port: int, timeout: float | None) -> list[str]:
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host.strip("[]")))]

    def look_up() -> list[str]:
        try:
            answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise socket.gaierror(*error.args) from None
        return list(dict.fromkeys(str(answer[4][0]) for answer in answers))

    return in_thread(look_up).result(capped_timeout(timeout))


def connect(
    host: str, port: int, timeout: float | None, dial: Callable[[str, float | None], T]
) -> T:
    """Try each of a name's addresses until one answers. Those that have failed come last."""
    *others, last = best_first(_resolve(host, port, timeout))
    for address in others:
        allowed = capped_timeout(timeout)
        note_address(address)
        try:
            # Half the time, so that one dead address leaves time for the others.
            return dial(address, DEFAULT_OPENING_TIMEOUT if allowed is None else allowed / 2)
        except Exception:
            note_unreachable(address)
    note_address(last)
    return dial(last, capped_timeout(timeout))
