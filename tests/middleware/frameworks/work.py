"""What every framework's one handler does. None of these apps mentions the middleware."""

import asyncio
import time

import httpx2

import onbudget


def refuse(request):
    raise httpx2.ConnectError("refused")


broken = onbudget.Client(transport=httpx2.MockTransport(refuse), policy=onbudget.Policy(backoff=0))


def blocking(action, body):
    if action == "broken":
        broken.get("http://stock")
    if action == "busy":
        httpx2.Response(429, request=httpx2.Request("GET", "http://stock")).raise_for_status()
    if action == "wrapped":
        try:
            broken.get("http://stock")
        except httpx2.ConnectError as error:
            raise RuntimeError("an SDK's own error") from error
    if action == "bug":
        try:
            broken.get("http://stock")
        except httpx2.ConnectError:
            raise KeyError("a bug of the app's own") from None
    if action == "slow":
        time.sleep(1.2)
        print(f"app: finished with {onbudget.remaining()}", flush=True)
    return f"{onbudget.remaining()} {body.decode()}"


async def waiting(action, body):
    if action == "late":
        async with onbudget.deadline(0.01):
            await asyncio.sleep(5)
    if action == "slow":
        try:
            await asyncio.sleep(1.2)
        except asyncio.CancelledError:
            print("app: cancelled", flush=True)
            raise
        print(f"app: finished with {onbudget.remaining()}", flush=True)
        return ""
    return blocking(action, body)
