import subprocess
import sys
from itertools import product

import pytest
from starlette import convertors
from starlette.routing import compile_path

from onbudget import ConfigError
from onbudget.config.settings import RouteSettings, RouteTable

SEGMENTS = ["a.b", "{a}", "{b}", "{c:path}", "{d:path}", "{e:int}", "{f}.{g}", "{h:slug}", "{i:x}"]
SEGMENTS += ["{1}", "{é}", "{"]
PATHS = ["a.b", "axb", "7", "", "a-b", "{1}", "{é}", "x\n"]


def test_patterns_are_accepted_and_matched_as_in_starlette(monkeypatch):
    slug = type("Slug", (convertors.StringConvertor,), {"regex": "[a-z-]+"})
    monkeypatch.setitem(convertors.CONVERTOR_TYPES, "slug", slug())
    paths = ["/" + "/".join(parts) for size in (1, 2, 3) for parts in product(PATHS, repeat=size)]
    for key in ("/" + "/".join(parts) for parts in product(SEGMENTS, repeat=2)):
        try:
            pattern = compile_path(key)[0]
        except (ValueError, AssertionError):
            with pytest.raises(ConfigError, match="is not a route"):
                RouteTable({key: RouteSettings()})
        else:
            table = RouteTable({key: RouteSettings()})
            matched = [path for path in paths if table.match("GET", path).name]
            assert matched == list(filter(pattern.fullmatch, paths)), key


def test_the_documented_patterns_do_not_load_starlette():
    routes = {"/a": {}, "GET /a/{id}/b": {}, "/files/{rest:path}": {}}
    program = (
        "import sys; from onbudget.config.loading import parse;"
        f"parse({{'routes': {routes}}}, 'test'); print('starlette' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
