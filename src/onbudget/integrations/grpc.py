"""grpcio: a unary call carries the time left, and a wait for a single response is cancelled.

The hooks are below the users' interceptors, so they see the timeout that those have chosen, and
reach the channels that already exist.
"""

import copy
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from grpc import _channel
from grpc.aio import _call

from onbudget.deadlines.aborting import AsyncWait, SyncWait
from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import CALL, NEARLY_OVER
from onbudget.deadlines.waits import Wait
from onbudget.errors import DeadlineExceeded
from onbudget.private_names import require

_NAME = "a gRPC call"
_EXCEEDED = grpc.StatusCode.DEADLINE_EXCEEDED


class RpcDeadlineExceeded(DeadlineExceeded, _channel._InactiveRpcError):  # type: ignore[misc]
    """Also a finished call and a future, which is what an interceptor expects of an error."""

    def __init__(self, message: str) -> None:
        DeadlineExceeded.__init__(self, message)
        self._state = _channel._RPCState((), (), (), _EXCEEDED, message)


class AioDeadlineExceeded(DeadlineExceeded, grpc.aio.AioRpcError):  # type: ignore[misc]
    def __init__(self, message: str) -> None:
        empty = grpc.aio.Metadata
        grpc.aio.AioRpcError.__init__(self, _EXCEEDED, empty(), empty(), message)
        DeadlineExceeded.__init__(self, message)


class _Call(Wait):
    def _stop(self, error: BaseException | None) -> bool:
        # gRPC has its own clock, by which the deadline may pass a moment earlier.
        return super()._stop(error) or (_timed_out(error) and self.left() < NEARLY_OVER)


class _SyncCall(_Call, SyncWait):
    error = RpcDeadlineExceeded
    channel: Any
    call: Any = None

    def segregated_call(self, *args: Any) -> Any:
        """Stands in for the core channel's method, which alone sees a blocking call's handle."""
        self.call = self.channel.segregated_call(*args)
        return self.call

    def abort(self, since_cut: float) -> float | None:
        if self.call is None:
            return NEARLY_OVER
        self.call.cancel(_EXCEEDED.value[0], "Deadline Exceeded")
        return None


class _AsyncCall(_Call, AsyncWait):
    error = AioDeadlineExceeded


@dataclass
class _Started:
    """Kept on a call that was started inside a deadline, and is waited for later."""

    wait: Wait
    error: DeadlineExceeded | None = None

    @contextmanager
    def waiting(self, wait: Wait, *, is_done: bool) -> Iterator[None]:
        if self.error:
            raise self.error
        try:
            if is_done:  # Its response is there, however late it is collected.
                yield
            else:
                with wait:
                    yield
        except grpc.RpcError as error:
            if isinstance(error, DeadlineExceeded):
                self.error = error if wait.was_cut else None
            elif _timed_out(error) and self.wait.left() < NEARLY_OVER:
                self.wait._note_cut(work_was_sent=True)
                self.error = wait.error(f"The deadline ran out during {_NAME}.")
                raise self.error from error
            raise


def install(patches: Patches) -> None:
    # A channel's interceptors are fixed when it is made, and cannot cancel a blocking call.
    unary, streamed = _channel._UnaryUnaryMultiCallable, _channel._StreamUnaryMultiCallable
    require("grpcio", (_channel, "_MultiThreadedRendezvous"), (_call, "_UnaryResponseMixin"))
    require("grpcio", (unary, "_blocking"), (streamed, "_blocking"))
    RpcDeadlineExceeded("").code()  # Fails if the private state has another form.
    for name in ("__call__", "with_call"):
        patches.wrap(unary, name, _block_unary)
        patches.wrap(streamed, name, _block_streamed)
    patches.wrap(unary, "future", _start_future)
    patches.wrap(_channel._MultiThreadedRendezvous, "result", _result, always=True)
    patches.wrap(_channel._MultiThreadedRendezvous, "exception", _exception, always=True)
    patches.wrap(_call.UnaryUnaryCall, "__init__", _start_async)
    patches.wrap(_call.StreamUnaryCall, "__init__", _start_async_stream)
    patches.wrap(_call._UnaryResponseMixin, "__await__", _await, always=True)


def _timed_out(error: object) -> bool:
    code = getattr(error, "code", None)
    return isinstance(error, grpc.RpcError) and callable(code) and code() is _EXCEEDED


def _key(method: Any, request: Any) -> Any:
    is_comparable = isinstance(request, bytes | str) or hasattr(request, "SerializeToString")
    return method, request if is_comparable else None


def _cancellable(stub: Any, wait: _SyncCall) -> Any:
    """A copy for this one call, because threads share the stub."""
    own = copy.copy(stub)
    wait.channel, own._channel = stub._channel, wait
    return own


def _block_unary(
    method: Any, stub: Any, request: Any, timeout: float | None = None, *args: Any, **kwargs: Any
) -> Any:
    with _SyncCall(_NAME, CALL, _key(stub._method, request)) as wait:
        return method(_cancellable(stub, wait), request, wait.timeout(timeout), *args, **kwargs)


def _block_streamed(method: Any, stub: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _SyncCall(_NAME, CALL, stub._method) as wait:
        return method(_cancellable(stub, wait), *args, **kwargs)


def _start_future(
    start: Any, stub: Any, request: Any, timeout: float | None = None, *args: Any, **kwargs: Any
) -> Any:
    wait = Wait(_NAME, CALL, _key(stub._method, request))
    wait.error = RpcDeadlineExceeded
    with wait:
        future = start(stub, request, wait.timeout(timeout), *args, **kwargs)
    future._onbudget = _Started(wait)
    return future


def _result(result: Any, future: Any, timeout: float | None = None) -> Any:
    if (started := getattr(future, "_onbudget", None)) is None:
        return result(future, timeout)
    wait = _SyncCall(_NAME, CALL, started.wait.key)
    wait.call = future._call
    with started.waiting(wait, is_done=future.done()):
        return result(future, timeout)


def _exception(exception: Any, future: Any, timeout: float | None = None) -> Any:
    if not hasattr(future, "_onbudget"):
        return exception(future, timeout)
    try:
        _result(partial(_raise_exception, exception), future, timeout)
    except grpc.RpcError as error:
        return error
    return None


def _raise_exception(exception: Any, future: Any, timeout: float | None) -> None:
    if (error := exception(future, timeout)) is not None:
        raise error


def _start_async(start: Any, call: Any, request: Any, at: Any, /, *args: Any, **kw: Any) -> None:
    """`at` is the call's deadline on the wall clock. Its method's name is the only `bytes`."""
    method = next((each for each in args if isinstance(each, bytes | str)), None)
    wait = Wait(_NAME, CALL, _key(method, request))
    wait.error = AioDeadlineExceeded
    with wait:
        if (seconds := wait.timeout()) is not None:
            at = time.time() + seconds if at is None else min(at, time.time() + seconds)
        start(call, request, at, *args, **kw)
    call._onbudget = _Started(wait)


def _start_async_stream(start: Any, call: Any, /, *args: Any, **kwargs: Any) -> None:
    start(call, *args, **kwargs)
    call._onbudget = _Started(Wait(_NAME))


def _await(wait_for: Any, call: Any) -> Any:
    started = getattr(call, "_onbudget", None)
    return wait_for(call) if started is None else _await_started(wait_for, call, started)


def _await_started(wait_for: Any, call: Any, started: _Started) -> Generator[Any, None, Any]:
    with started.waiting(_AsyncCall(_NAME, CALL, started.wait.key), is_done=call.done()):
        return (yield from wait_for(call))
