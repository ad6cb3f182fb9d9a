from fastapi import Body, FastAPI
from fastapi.responses import PlainTextResponse

from tests.middleware.frameworks import work

app = FastAPI(default_response_class=PlainTextResponse)
BODY = Body(b"")


@app.api_route("/sync/{action}", methods=["GET", "POST"])
def blocking(action: str, body: bytes = BODY):
    return work.blocking(action, body)


@app.api_route("/async/{action}", methods=["GET", "POST"])
async def waiting(action: str, body: bytes = BODY):
    return await work.waiting(action, body)
