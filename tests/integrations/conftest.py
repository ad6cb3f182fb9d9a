import pytest

import onbudget


@pytest.fixture
def instrumented():
    with onbudget.instrument() as instrumentation:
        yield instrumentation
