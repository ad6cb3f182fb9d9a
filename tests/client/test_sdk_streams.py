"""Streamed answers through the real openai and anthropic packages, from a server of our own."""

import asyncio
import json
from contextlib import aclosing, closing

import anthropic
import openai
import pytest

from onbudget import AsyncClient, Client, DeadlineExceeded, Policy
from onbudget.errors import causes, status_for
from tests.conftest import eventually
from tests.peer import events, pings

ASYNC = ["AsyncOpenAI", "AsyncAnthropic"]


class Model:
    """Writes one provider's events, and reads them back through its package."""

    def __init__(self, name):
        self.name, self.tokens = name, []
        self.module = openai if "OpenAI" in name else anthropic
        named = b'event: ping\ndata: {"type": "ping"}\n\n'
        self.pings = pings() if self.module is openai else pings(named)

    def token(self, text):
        if self.module is openai:
            return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode()
        kind, delta = "content_block_delta", {"type": "text_delta", "text": text}
        data = json.dumps({"type": kind, "index": 0, "delta": delta})
        return f"event: {kind}\ndata: {data}\n\n".encode()

    def _note(self, event):
        is_openai = self.module is openai
        self.tokens.append(event.choices[0].delta.content if is_openai else event.delta.text)

    async def ask(self, server, **policy):
        client = (AsyncClient if self.name in ASYNC else Client)(policy=Policy(backoff=0, **policy))
        sdk = getattr(self.module, self.name)(
            api_key="fake", base_url=server.url, http_client=client, max_retries=0
        )
        create = sdk.chat.completions.create if self.module is openai else sdk.messages.create
        stream = create(model="any", max_tokens=9, messages=[], stream=True)
        if self.name in ASYNC:
            async with aclosing(client):
                async for event in await stream:
                    self._note(event)
        else:
            with closing(client):
                for event in stream:
                    self._note(event)


@pytest.fixture(params=["OpenAI", "Anthropic", *ASYNC])
def model(request):
    return Model(request.param)


@pytest.mark.parametrize(
    ("model", "hedge"),
    [*((name, False) for name in ["OpenAI", "Anthropic", *ASYNC]), *((n, True) for n in ASYNC)],
    indirect=["model"],
)
async def test_a_slow_first_token_is_rescued_in_spite_of_pings(model, hedge, peer):
    slow = events(*model.pings, model.token("late"))
    server = peer(slow, events(*model.pings[:2], model.token("a"), 0.01, model.token("b")))
    await model.ask(
        server, timeouts=[0.5, 20], hedge=hedge, first_chunk_timeout=20, idempotency_keys=True
    )
    first, second = server.seen
    assert model.tokens == ["a", "b"] and first.body == second.body
    await asyncio.to_thread(eventually, lambda: first.hung_up)


async def test_without_a_key_a_slow_first_token_is_not_asked_for_again(model, peer):
    server = peer(events(*model.pings))
    with pytest.raises(model.module.APITimeoutError) as caught:
        await model.ask(server, first_chunk_timeout=0.2)
    cause = caught.value.__cause__
    assert cause.limit == "first_chunk"
    assert sum(not attempt.reason.startswith("no connection") for attempt in cause.attempts) == 1


async def test_a_stall_in_the_middle_ends_the_stream_and_repeats_no_token(model, peer):
    server = peer(events(model.token("a"), model.token("b"), *model.pings))
    # Older versions of the packages do not wrap an error that comes in the middle of a stream.
    with pytest.raises((model.module.APITimeoutError, DeadlineExceeded)) as caught:
        await model.ask(server, first_chunk_timeout=20, stall_timeout=0.1, idempotency_keys=True)
    assert "stall" in [getattr(cause, "limit", None) for cause in causes(caught.value)]
    assert (model.tokens, len(server.seen), status_for(caught.value)) == (["a", "b"], 1, 504)
