"""One side of the demo: inventory, two instances of orders, and a load balancer in front."""

import asyncio
import itertools
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, TypeAlias

from onbudget.lab.faultserver import AttemptOutcomes
from onbudget.lab.load import RawClient
from onbudget.lab.processes import Server, allow_many_sockets
from onbudget.middleware.ratelimit.shared_buckets import table_file
from onbudget.middleware.storage.folders import app_folder

CUSTOMER_TIMEOUT = 1.0
CHECK_EVERY = 0.4
DRAIN_DELAY = 0.8
"""Long enough for the balancer's next check to see that an instance is stopping."""

_SERVERS = {"plain": ("uvicorn", "--no-access-log"), "onbudget": ("onbudget", "serve")}
_ORDERS = {"plain": "plain:orders", "onbudget": "orders:app"}
_INVENTORY = {"plain": "plain:inventory", "onbudget": "inventory:app"}


class Deployment(ExitStack):
    """`side` is "plain" or "onbudget". Its processes keep their state in `folder`."""

    def __init__(self, side: str, folder: str) -> None:
        super().__init__()
        self._side, self._folder = side, folder
        # A server that is killed cannot remove its rate limit, whose file is outside the folder.
        self.limits = table_file(app_folder(Path(folder, "onbudget"), "orders"))
        self.callback(self.limits.unlink, missing_ok=True)
        self._in_service: list[tuple[Server, RawClient]] = []
        self._turns = itertools.count()

    async def start(self) -> None:
        app = f"{__package__}.{_INVENTORY[self._side]}"
        self._inventory = self._launch("network:create_app", "--factory", INVENTORY_APP=app)
        await self._inventory.ready()
        await self._add_instances()

    def _launch(self, app: str, *options: str, **env: str) -> Server:
        env |= {"XDG_STATE_HOME": self._folder, "ONBUDGET_DRAIN_DELAY": f"{DRAIN_DELAY}s"}
        command = (*_SERVERS[self._side], f"{__package__}.{app}", "--port=0", *options)
        return self.enter_context(Server(*command, env=env, cwd=self._folder))

    async def _add_instances(self) -> None:
        url = self._inventory.url
        for server in [self._launch(_ORDERS[self._side], INVENTORY_URL=url) for _ in range(2)]:
            await server.ready()
            # The first order imports much of the HTTP library, so a customer must not wait for it.
            with RawClient(server.port, timeout=30) as client:
                await client.send("POST", "/orders", order_body(f"first-{server.port}"))
            client = self.enter_context(RawClient(server.port, timeout=CUSTOMER_TIMEOUT))
            self._in_service.append((server, client))

    async def order(self, name: str, faults: AttemptOutcomes | None) -> int:
        """The balancer uses the instances in turn, and sends nothing twice."""
        _, client = self._in_service[next(self._turns) % len(self._in_service)]
        return (await client.send("POST", "/orders", order_body(name, faults))).status

    def direct_client(self, timeout: float) -> RawClient:
        """A client for one instance, without the balancer."""
        return self.enter_context(RawClient(self._in_service[0][0].port, timeout=timeout))

    async def restart(self) -> None:
        """Start two new instances, and then stop the old ones in turn."""
        old = list(self._in_service)
        await self._add_instances()
        for server, client in old:
            server.terminate()
            # On average, a signal comes half way between two of the balancer's checks.
            await asyncio.sleep(CHECK_EVERY / 2)
            with suppress(OSError):
                while (await client.send("GET", "/readyz")).status == 200:
                    await asyncio.sleep(CHECK_EVERY)
            self._in_service.remove((server, client))
        for server, _ in old:
            await server.ended()

    async def inventory_records(self) -> Any:
        with RawClient(self._inventory.port, timeout=60) as client:
            return json.loads((await client.send("GET", "/records")).body)


def order_body(name: str, faults: AttemptOutcomes | None = None) -> bytes:
    return json.dumps({"id": name, "faults": faults or [(0, False, 200)]}).encode()


Sides: TypeAlias = dict[str, Deployment]


@asynccontextmanager
async def deploy_both() -> AsyncIterator[Sides]:
    allow_many_sockets()
    with tempfile.TemporaryDirectory(prefix="onbudget-demo-") as folder, ExitStack() as stack:
        sides = {side: stack.enter_context(closing(Deployment(side, folder))) for side in _SERVERS}
        await asyncio.gather(*(side.start() for side in sides.values()))
        yield sides
