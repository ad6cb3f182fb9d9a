"""FastAPI and SQLAlchemy with a pool of 5, for `runaway.py`. It does not import onbudget."""

import os

from fastapi import FastAPI
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

URL, POOL = os.environ["DATABASE_URL"], {"pool_size": 5, "max_overflow": 0}
QUERY = text("SELECT pg_sleep(:seconds)")
app = FastAPI()

if "asyncpg" in URL:
    engine = create_async_engine(URL, **POOL)

    @app.get("/report")
    async def report(seconds: float):
        async with engine.connect() as connection:
            await connection.execute(QUERY, {"seconds": seconds})

else:
    engine = create_engine(URL, **POOL)

    @app.get("/report")
    def report(seconds: float):
        with engine.connect() as connection:
            connection.execute(QUERY, {"seconds": seconds})
