"""What all the connections of a worker share."""

import asyncio
import time
from email.utils import formatdate

from uvicorn.server import ServerState


class WorkerState(ServerState):
    keep_alive = True

    def keep_date_current(self) -> None:
        date = formatdate(usegmt=True).encode()
        self.date_line = b"date: " + date
        self.default_headers = [(b"date", date)]  # uvicorn's WebSockets use this.
        asyncio.get_running_loop().call_later(1.01 - time.time() % 1, self.keep_date_current)
