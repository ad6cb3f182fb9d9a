from litestar import Litestar, route

from tests.middleware.frameworks import work


@route("/sync/{action:str}", http_method=["GET", "POST"], sync_to_thread=True)
def blocking(action: str, body: bytes) -> str:
    return work.blocking(action, body)


@route("/async/{action:str}", http_method=["GET", "POST"])
async def waiting(action: str, body: bytes) -> str:
    return await work.waiting(action, body)


app = Litestar([blocking, waiting])
