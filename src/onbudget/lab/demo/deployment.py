"""One side of the demo: inventory, two instances of orders, and a load balancer before them."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from onbudget.lab.processes import Server
from onbudget.lab.raw_client import RawClient
from onbudget.lab.sampling import AttemptOutcomes
from onbudget.middleware.ratelimit.shared_buckets import table_file
from onbudget.middleware.storage.folders import app_folder

PATIENCE = 1.0
"""How long a customer waits for an answer."""
CHECK_EVERY = 0.4
DRAIN_DELAY = 0.8
"""Long enough for the balancer's next check to find that an instance is going."""

_PLAIN = ("uvicorn", "--no-access-log", "--port=0")
_SERVE = ("onbudget", "serve", "--port=0")
_COMMANDS = {
    "plain": (
        (*_PLAIN, "--factory", f"{__package__}.network:plain"),
        (*_PLAIN, f"{__package__}.plain:orders"),
    ),
    "onbudget": (
        (*_SERVE, "--factory", f"{__package__}.network:guarded"),
        (*_SERVE, f"{__package__}.orders:app"),
    ),
}


class Deployment:
    """Its processes keep their state in `folder`."""

    def __init__(self, side: str, folder: str) -> None:
        self._inventory_command, self._orders_command = _COMMANDS[side]
        self._folder, self._stack = folder, ExitStack()
        # A server that is killed cannot remove its rate limit, which lives outside the folder.
        self.limits = table_file(app_folder(Path(folder, "onbudget"), "orders"))
        self._stack.callback(self.limits.unlink, missing_ok=True)
        self._instances: dict[Server, RawClient] = {}
        self._in_service: list[Server] = []
        self._turns = itertools.count()

    async def start(self) -> None:
        self._inventory = await self._launch(self._inventory_command).ready()
        await self._add_instances()

    def close(self) -> None:
        self._stack.close()

    def _launch(self, command: Sequence[str], **env: str) -> Server:
        env |= {"XDG_STATE_HOME": self._folder, "ONBUDGET_DRAIN_DELAY": f"{DRAIN_DELAY}s"}
        return self._stack.enter_context(Server(*command, env=env, cwd=self._folder))

    async def _add_instances(self) -> None:
        url = self._inventory.url
        for server in [self._launch(self._orders_command, INVENTORY_URL=url) for _ in range(2)]:
            await server.ready()
            # The first order loads half of the HTTP library, so it is not left to a customer.
            with RawClient(server.port, timeout=30) as caller:
                await caller.send("POST", "/orders", _order(f"first-{server.port}", []))
            caller = self._stack.enter_context(RawClient(server.port, timeout=PATIENCE))
            self._instances[server] = caller
            self._in_service.append(server)

    async def order(self, name: str, faults: AttemptOutcomes) -> int:
        """The balancer takes the instances in turn, and sends nothing twice."""
        server = self._in_service[next(self._turns) % len(self._in_service)]
        return (await self._instances[server].send("POST", "/orders", _order(name, faults))).status

    def direct(self, patience: float) -> RawClient:
        """A way past the balancer, to one instance."""
        return self._stack.enter_context(RawClient(self._in_service[0].port, timeout=patience))

    async def restart(self) -> None:
        """Start two new instances, and then stop the old ones in turn."""
        old = list(self._in_service)
        await self._add_instances()
        for server in old:
            server.terminate()
            await self._watch(server)
        for server in old:
            await server.ended()

    async def _watch(self, server: Server) -> None:
        """The signal falls half way between two of the balancer's checks, as it does on average."""
        await asyncio.sleep(CHECK_EVERY / 2)
        with suppress(OSError):
            while (await self._instances[server].send("GET", "/readyz")).status == 200:
                await asyncio.sleep(CHECK_EVERY)
        self._in_service.remove(server)

    async def ledger(self) -> Any:
        with RawClient(self._inventory.port, timeout=60) as caller:
            return json.loads((await caller.send("GET", "/ledger")).body)


def _order(name: str, faults: AttemptOutcomes) -> bytes:
    return json.dumps({"id": name, "faults": faults or [(0, False, 200)]}).encode()
