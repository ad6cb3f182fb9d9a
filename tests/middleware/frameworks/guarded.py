import onbudget
from tests.middleware.frameworks.on_fastapi import app

app.add_middleware(onbudget.Middleware, budget=0.6)
