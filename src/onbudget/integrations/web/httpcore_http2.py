"""Cut one of httpcore's HTTP/2 streams, and leave the connection to the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from onbudget.deadlines.aborting import AsyncWait
from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import CALL, QUEUE, WaitKind
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.web.calls import HttpCall, current_call, run_with
from onbudget.integrations.web.httpcore import wait_async, wrap_in_call
from onbudget.private_names import require

_IS_READ_LOCK = "_onbudget_read_lock"
_CANCEL = 8


def install(patches: Patches, name: str) -> None:
    if find_spec("h2") is None:
        return
    core, locks = import_module(name), import_module(f"{name}._synchronization")
    plain, asynchronous = core.HTTP2Connection, core.AsyncHTTP2Connection
    # httpcore has no way to give up one stream: any error in a read ends the connection.
    methods = "_read_incoming_data _write_outgoing_data _receive_remote_settings_change"
    state = "_read_lock _read_exception _write_exception _connection_error _h2_state"
    require(
        name,
        (plain(None, None), f"{methods} _response_closed {state}"),
        (asynchronous(None, None), f"{methods} _response_closed {state}"),
        (locks.Lock(), "_lock"),
        (locks.Semaphore(1), "_semaphore"),
    )
    wrap = partial(wrap_in_call, patches)
    wrap(plain, "handle_request", _begin)
    wrap(asynchronous, "handle_async_request", _begin)
    wrap(plain, "_read_incoming_data", _read)
    wrap(asynchronous, "_read_incoming_data", _read_async)
    for shared in "_write_outgoing_data", "_receive_remote_settings_change":
        wrap(plain, shared, _uncut)
        wrap(asynchronous, shared, _uncut_async)
    wrap(plain, "_response_closed", _close_stream)
    wrap(asynchronous, "_response_closed", _close_stream)
    wrap(locks.Lock, "__enter__", _lock)
    wrap(locks.AsyncLock, "__aenter__", _lock_async)
    wrap(locks.Semaphore, "acquire", _take_stream)
    wrap(locks.AsyncSemaphore, "acquire", _take_stream_async)


def _begin(call: HttpCall, handle: Any, connection: Any, /, request: Any) -> Any:
    call.refuse_if_late()
    vars(connection._read_lock)[_IS_READ_LOCK] = True
    return handle(connection, request)


@contextmanager
def _keeping(connection: Any) -> Iterator[None]:
    """A read that was cut has lost no data, so the next stream can take over."""
    try:
        yield
    except DeadlineExceeded as error:
        if connection._read_exception is error:
            connection._read_exception = None
            connection._connection_error = connection._write_exception is not None
        raise


def _read(call: HttpCall, read: Any, connection: Any, /, request: Any) -> Any:
    with _keeping(connection):
        return read(connection, request)


async def _read_async(call: HttpCall, read: Any, connection: Any, /, request: Any) -> Any:
    with _keeping(connection):
        return await read(connection, request)


def _uncut(call: HttpCall, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """This work is for all the streams. Half a frame would break them."""
    return run_with(current_call, None, partial(method, *args, **kwargs))


async def _uncut_async(call: HttpCall, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = current_call.set(None)
    try:
        return await method(*args, **kwargs)
    finally:
        current_call.reset(token)


def _close_stream(call: HttpCall, close: Any, connection: Any, /, stream_id: int) -> Any:
    """httpcore only forgets a stream, which then still counts against the server's limit. The
    reset goes out with the connection's next write."""
    if call.cut is not None:
        from h2.exceptions import H2Error

        with suppress(H2Error, KeyError):  # It has ended, or has not begun.
            connection._h2_state.reset_stream(stream_id, _CANCEL)
    return close(connection, stream_id)


def _acquire(call: HttpCall, acquire: Callable[..., bool], kind: WaitKind) -> None:
    def try_for(seconds: float | None) -> None:
        if not (acquire() if seconds is None else acquire(timeout=seconds)):
            raise TimeoutError

    if not acquire(blocking=False):
        call.in_slices(try_for, None, TimeoutError, kind)


def _lock(call: HttpCall, enter: Any, lock: Any, /) -> Any:
    """One stream reads for all, and the others wait for this lock."""
    if _IS_READ_LOCK not in vars(lock):
        return enter(lock)
    _acquire(call, lock._lock.acquire, CALL)
    return lock


def _lock_async(call: HttpCall, enter: Any, lock: Any, /) -> Any:
    return wait_async(call, enter, lock) if _IS_READ_LOCK in vars(lock) else enter(lock)


def _take_stream(call: HttpCall, _: Any, semaphore: Any, /) -> None:
    _acquire(call, semaphore._semaphore.acquire, QUEUE)


async def _take_stream_async(call: HttpCall, acquire: Any, semaphore: Any, /) -> None:
    # A new connection takes most of its own permits, and that must not be left half done.
    permits = getattr(semaphore, "_anyio_semaphore", None)
    if permits is None or permits.value > 0:
        await acquire(semaphore)
    else:
        with call.wait(AsyncWait, QUEUE):
            await acquire(semaphore)
