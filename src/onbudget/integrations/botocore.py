"""botocore, and so boto3: its retries and its errors. It waits in urllib3."""

from functools import partial
from typing import Any

from botocore.credentials import CredentialResolver
from botocore.endpoint import Endpoint
from botocore.exceptions import BotoCoreError, ReadTimeoutError
from botocore.hooks import HierarchicalEmitter, first_non_none_response
from botocore.httpsession import URLLib3Session
from botocore.response import StreamingBody

from onbudget.deadlines.blocks import detached
from onbudget.deadlines.patching import Patches
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.web.calls import check_pause, run_with, sdk_operation
from onbudget.integrations.web.errors import translating


def install(patches: Patches) -> None:
    patches.wrap(Endpoint, "make_request", _call)
    patches.wrap(URLLib3Session, "send", _send)
    # A handler of our own would miss the clients that exist already, and the delay that won.
    patches.wrap(HierarchicalEmitter, "emit", _emit)
    patches.wrap(CredentialResolver, "load_credentials", _find_credentials)
    for name in vars(StreamingBody).keys() & {"read", "readinto"}:
        patches.wrap(StreamingBody, name, _read)


def _translating(url: str | None, request: Any = None) -> translating:
    def native(cut: DeadlineExceeded) -> Exception:
        error: Exception = ReadTimeoutError(endpoint_url=url, request=request, error=cut)
        return error

    return translating(BotoCoreError, native)


def _call(make: Any, endpoint: Any, /, operation_model: Any, request_dict: Any) -> Any:
    work = partial(make, endpoint, operation_model, request_dict)
    with _translating(request_dict.get("url")):
        return run_with(sdk_operation, operation_model.name, work)


def _send(send: Any, session: Any, /, request: Any) -> Any:
    with _translating(request.url, request):
        return send(session, request)


def _read(read: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _translating(None):
        return read(*args, **kwargs)


def _emit(emit: Any, emitter: Any, /, event_name: str, **details: Any) -> Any:
    # aiobotocore's emitter is a subclass, which returns a coroutine.
    if type(emitter) is not HierarchicalEmitter or not event_name.startswith("needs-retry."):
        return emit(emitter, event_name, **details)
    if isinstance(details.get("caught_exception"), DeadlineExceeded):
        return []
    answers = emit(emitter, event_name, **details)
    if seconds := first_non_none_response(answers):
        check_pause(seconds)
    return answers


def _find_credentials(find: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A provider that times out counts as having none, and the client would keep that answer."""
    with detached():
        return find(*args, **kwargs)
