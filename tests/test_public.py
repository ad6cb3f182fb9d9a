import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

import onbudget
from onbudget.cli.main import app
from onbudget.config.schema import keys_of
from onbudget.config.settings import RequestSettings
from onbudget.middleware.stack import Options
from tests.conftest import ROOT


def test_the_public_names():
    assert sorted(onbudget.__all__) == [
        *("AsyncClient", "Attempt", "CircuitOpen", "Client", "Config", "ConfigError"),
        *("DeadlineExceeded", "Error", "Middleware", "Policy", "Pool", "PoolFull"),
        *("deadline", "detached", "load", "remaining", "retry"),
    ]
    assert all(getattr(onbudget, name).__doc__ for name in onbudget.__all__)


def test_the_middlewares_typed_options_are_the_request_level_keys():
    assert Options.__optional_keys__ == keys_of(RequestSettings).keys()


def test_import_loads_no_numpy_cli_or_server_package():
    program = "import onbudget, sys; onbudget.AsyncClient(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "httpx2" in loaded
    assert not loaded & {"numpy", "typer", "rich", "uvicorn", "starlette", "sqlite3", "redis"}


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).output == f"onbudget {version}\n"


@pytest.mark.parametrize("command", ["demo", "serve", "check", "plan", "drill", "keys"])
def test_every_command_has_help_with_an_example(command):
    assert f"Example: onbudget {command}" in CliRunner().invoke(app, [command, "--help"]).output
