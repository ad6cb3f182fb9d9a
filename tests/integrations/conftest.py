import pytest

import onbudget
from tests.integrations.postgres import INITDB, PGBOUNCER, start_pgbouncer, start_postgres


@pytest.fixture
def instrumented():
    with onbudget.instrument() as instrumentation:
        yield instrumentation


@pytest.fixture(scope="session")
def postgres():
    if not INITDB:
        pytest.skip("PostgreSQL is not installed")
    with start_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    if not PGBOUNCER:
        pytest.skip("PgBouncer is not installed")
    with start_pgbouncer(postgres) as server:
        yield server
