"""A `transaction` route runs again if its process died, unless it had answered by then.

A response is not stored while the app is still at work after it, so such a claim looks the same
as one that rolled back. A second record, the receipt, tells the two apart.
"""

import asyncio
import secrets
from contextlib import suppress

from msgspec.structs import replace

from onbudget.stores.keeper import Keeper
from onbudget.stores.protocol import Claim, Record, Response, StoreError

_PATIENCE = 2.0


async def leave_receipt(keeper: Keeper, claim: Claim) -> None:
    receipt = _receipt(claim)
    with suppress(StoreError, TimeoutError):
        if await keeper.claim(receipt, _PATIENCE) is None:
            keeper.finish(receipt, Response(204, [], b""))


async def take_over(keeper: Keeper, claim: Claim, dead: Record, patience: float) -> Record | None:
    """As `Keeper.claim`, for the same request as the `dead` one."""
    receipt = _receipt(claim)
    if found := await keeper.claim(receipt, patience):
        return replace(dead, state="running") if found.state == "running" else dead
    await asyncio.wait([keeper.release(receipt)], timeout=patience)
    # The stores compare fingerprints for equality, and the stored one may be of an older version.
    return await keeper.claim(replace(claim, rerun=True, fingerprint=dead.fingerprint), patience)


def _receipt(claim: Claim) -> Claim:
    return replace(
        claim, id="=" + claim.id, token=secrets.token_hex(12), key="=" + claim.key, rerun=True
    )
