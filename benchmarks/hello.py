"""The apps that the benchmarks of throughput ask."""

from fastapi import FastAPI, Request


async def raw(scope, receive, send):
    if scope["type"] == "http":
        headers = [(b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"ok"})


def fastapi(decorate=lambda handler: handler):
    app = FastAPI()

    @app.get("/")
    @decorate
    async def hello(request: Request):
        return {"hello": "world"}

    return app


def with_slowapi():
    from slowapi import Limiter
    from slowapi.util import get_remote_address

    return fastapi(Limiter(get_remote_address).limit("1000000/second"))
