"""Liveness and readiness. No limit applies to them."""

from onbudget.middleware.asgi import Scope, Send
from onbudget.middleware.problems import send_problem

LIVENESS = "/livez"
READINESS = "/readyz"
PROBES = (LIVENESS, READINESS)


async def answer_probe(scope: Scope, send: Send, *, draining: bool = False) -> None:
    if draining:
        await send_problem(scope, send, 503, "draining", "The server is shutting down.")
        return
    headers = [(b"content-type", b"text/plain"), (b"content-length", b"3")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok\n"})
