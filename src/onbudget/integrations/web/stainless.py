"""The backoff and the errors of an SDK that Stainless has generated."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from importlib import import_module
from typing import Any

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web.calls import check_pause
from onbudget.integrations.web.errors import translating
from onbudget.private_names import require


class Sdk:
    def __init__(self, name: str) -> None:
        self._name, self._package = name, import_module(name)
        self._base = import_module(f"{name}._base_client")

    def install(self, patches: Patches) -> None:
        base, package = self._base, self._package
        # No public hook sees the length of a backoff, or can replace an error.
        require(self._name, (base, "BaseClient SyncAPIClient AsyncAPIClient"))
        require(self._name, (base.BaseClient, "_calculate_retry_timeout _prepare_url"))
        require(self._name, (package.Stream, "__stream__"), (package.AsyncStream, "__stream__"))
        self._http = getattr(base, "httpx2", None) or base.httpx
        if hasattr(base.BaseClient, "_retry_plan"):  # It may choose a longer pause.
            patches.wrap(base.BaseClient, "_retry_plan", _plan_pause)
        else:
            patches.wrap(base.BaseClient, "_calculate_retry_timeout", _plan_pause)
        patches.wrap(base.SyncAPIClient, "request", self._call)
        patches.wrap(base.AsyncAPIClient, "request", self._call_async)
        patches.wrap(package.Stream, "__stream__", self._stream, always=True)
        patches.wrap(package.AsyncStream, "__stream__", self._stream_async, always=True)

    def _calling(self, client: Any, options: Any) -> translating:
        def native(cut: Exception) -> Any:
            request = vars(cut).get("_request")  # A cut during a backoff has none.
            url = client._prepare_url(options.url)
            return self._package.APITimeoutError(request or self._http.Request(options.method, url))

        return translating(self._package.APIError, native)

    def _streaming(self, stream: Any) -> translating:
        package = self._package
        return translating(
            package.APIError, lambda _: package.APITimeoutError(stream.response.request)
        )

    def _call(
        self, call: Any, client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._calling(client, options):
            return call(client, cast_to, options, *args, **kwargs)

    async def _call_async(
        self, call: Any, client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._calling(client, options):
            return await call(client, cast_to, options, *args, **kwargs)

    def _stream(self, events: Any, stream: Any, /) -> Iterator[Any]:
        with self._streaming(stream):
            yield from events(stream)

    async def _stream_async(self, events: Any, stream: Any, /) -> AsyncIterator[Any]:
        with self._streaming(stream):
            async with aclosing(events(stream)) as source:
                async for event in source:
                    yield event


def _plan_pause(plan: Any, /, *args: Any, **kwargs: Any) -> Any:
    planned = plan(*args, **kwargs)
    check_pause(planned[0] if isinstance(planned, tuple) else planned)
    return planned
