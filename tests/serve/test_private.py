"""`onbudget serve` checks uvicorn before it starts a worker."""

import sys

import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onbudget import ConfigError
from onbudget.serve.private import check_uvicorn


def test_an_old_version_stops_the_command_before_any_worker_starts(spawn, tmp_path):
    (tmp_path / "shop.py").write_text("print('imported')")
    old = "import uvicorn, onbudget.cli.main as cli; uvicorn.__version__ = '0.9.1'; cli.main()"
    server = spawn([sys.executable, "-c", old, "serve", "shop:app", "--port=0"])
    assert server.wait() == 2
    assert server.log.startswith("onbudget serve needs uvicorn 0.26 or newer, but 0.9.1 is")
    assert server.log.count("\n") == 1


def test_a_newer_version_needs_only_the_names_that_we_use(monkeypatch):
    monkeypatch.setattr(uvicorn, "__version__", "0.999.0rc1")
    check_uvicorn()
    monkeypatch.delattr(HttpToolsProtocol, "_get_upgrade")
    with pytest.raises(ConfigError, match=r"has no HttpToolsProtocol\._get_upgrade"):
        check_uvicorn()


def test_a_missing_instance_attribute_or_module_is_named(monkeypatch):
    original = HttpToolsProtocol.__init__

    def without_pipeline(self, *arguments):
        original(self, *arguments)
        del self.pipeline

    monkeypatch.setattr(HttpToolsProtocol, "__init__", without_pipeline)
    with pytest.raises(ConfigError, match=r"has no HttpToolsProtocol\.pipeline"):
        check_uvicorn()
    monkeypatch.setitem(sys.modules, "uvicorn.lifespan.on", None)
    with pytest.raises(ConfigError, match=r"cannot run on uvicorn .*uvicorn\.lifespan\.on"):
        check_uvicorn()
