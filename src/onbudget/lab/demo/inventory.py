"""The inventory service. The middleware runs a keyed write once, and replays it for a repeat."""

from starlette.applications import Starlette
from starlette.routing import Route

import onbudget
from onbudget.lab.demo.shop import reserve_stock

app = Starlette(routes=[Route("/reservations", reserve_stock, methods=["POST"])])
app.add_middleware(onbudget.Middleware)
