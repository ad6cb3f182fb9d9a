"""`instrument()` itself, and the setting that calls it."""

import importlib
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest

import onbudget
from onbudget import ConfigError, Middleware, deadline, instrument
from onbudget.deadlines.patching import Patches
from onbudget.integrations import registry

_numbers = itertools.count()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Makes a library that has not been imported. Its integration adds "ours" to each answer."""

    def make(*, broken=False):
        name = f"fake_library_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text("class Client:\n    def get(self): return ['own']")
        importlib.invalidate_caches()

        def install(patches):
            patches.wrap(sys.modules[name].Client, "get", lambda get, self: [*get(self), "ours"])
            if broken:
                raise ImportError("It has no Client._send.")

        def get():
            with deadline(60):
                return importlib.import_module(name).Client().get()

        integration = SimpleNamespace(install=install, __spec__=None)
        monkeypatch.setitem(sys.modules, f"onbudget.integrations.{name}", integration)
        monkeypatch.setitem(registry.LIBRARIES, name, name)
        return SimpleNamespace(name=name, get=get)

    monkeypatch.syspath_prepend(tmp_path)
    return make


@pytest.mark.parametrize("imported", [False, True])
def test_a_library_is_hooked_once_before_or_after_its_import(library, imported):
    fake = library()
    assert not imported or fake.get() == ["own"]
    for _ in range(2):
        with instrument(fake.name), instrument(fake.name, fake.name):
            assert fake.get() == ["own", "ours"]
            assert sys.modules[fake.name].Client().get() == ["own"]
        assert fake.get() == ["own"]


def test_an_import_after_undo_is_left_alone(library):
    fake = library()
    instrument(fake.name).undo()
    assert fake.get() == ["own"]


def test_a_name_brings_what_it_needs_and_no_more(library, monkeypatch):
    top, middle, bottom, other = fakes = [library() for _ in range(4)]
    monkeypatch.setitem(registry.NEEDS, top.name, (middle.name,))
    monkeypatch.setitem(registry.NEEDS, middle.name, (bottom.name,))
    with instrument(top.name):
        assert ["ours" in fake.get() for fake in fakes] == [True, True, True, False]
    with instrument():
        assert "ours" in other.get()


@pytest.mark.parametrize("unknown", ["mysql", "", None, ["redis"]])
def test_an_unknown_name_is_refused_and_turns_nothing_on(library, unknown):
    fake = library()
    with pytest.raises(ConfigError, match=r"has no library .* It has: aiohttp, "):
        instrument(fake.name, unknown)
    assert fake.get() == ["own"]


def test_undo_ends_only_what_that_call_turned_on(library):
    first, second = library(), library()
    with instrument(first.name):
        inner = instrument(first.name, second.name)
        assert "ours" in first.get() and "ours" in second.get()
        inner.undo()
        assert "ours" in first.get() and "ours" not in second.get()
        with instrument(second.name):
            inner.undo()
            assert "ours" in second.get()


def test_undo_keeps_another_librarys_wrapper(library):
    fake = library()
    with instrument(fake.name):
        client = importlib.import_module(fake.name).Client
        Patches().wrap(client, "get", lambda get, self: [*get(self), "theirs"])
        assert fake.get() == ["own", "ours", "theirs"]
    assert fake.get() == ["own", "theirs"]
    with instrument(fake.name):
        assert fake.get() == ["own", "theirs", "ours"]


def test_a_version_that_cannot_be_hooked_is_reported_once_and_left_alone(library, caplog):
    broken, sound = library(broken=True), library()
    for _ in range(2):
        with instrument(broken.name, sound.name):
            assert (broken.get(), sound.get()) == (["own"], ["own", "ours"])
    [record] = caplog.records
    assert broken.name in record.message and "It has no Client._send." in record.message


def test_no_third_party_library_is_imported():
    program = """
import json, sys, onbudget
onbudget.instrument()
print(json.dumps(list(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    roots = {module.partition(".")[0] for module in registry.LIBRARIES.values()}
    assert not run.stderr
    assert not (roots - sys.stdlib_module_names) & set(json.loads(run.stdout))


async def app(scope, receive, send):
    """It answers with the names of the libraries that are turned on."""
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": " ".join(registry._enabled).encode()})


ALL = set(registry.LIBRARIES)
REQUESTS = {"requests", "urllib3", "http.client"}


@pytest.mark.parametrize(
    ("in_file", "variable", "expected"),
    [
        (None, None, set()),
        ("true", None, ALL),
        ("false", None, set()),
        ("[]", None, set()),
        ('["requests"]', None, REQUESTS),
        (None, "true", ALL),
        ("false", "1", ALL),
        ("true", "False", set()),
        ("true", "anyio", {"anyio"}),
        (None, "anyio, requests", {"anyio", *REQUESTS}),
        (None, '["anyio", "requests"]', {"anyio", *REQUESTS}),
    ],
)
def test_the_setting_under_the_middleware_alone(tmp_path, monkeypatch, in_file, variable, expected):
    (file := tmp_path / "onbudget.toml").write_text(setting(in_file))
    if variable:
        monkeypatch.setenv("ONBUDGET_INSTRUMENT", variable)
    monkeypatch.setattr(registry, "_enabled", {})
    try:
        Middleware(app, config=onbudget.load(file))
        assert set(registry._enabled) == expected
    finally:
        registry.Instrumentation(tuple(registry._enabled)).undo()


def setting(value):
    return "" if value is None else f"[server]\ninstrument = {value}"


@pytest.mark.parametrize(
    ("in_file", "variable"), [('["mysql"]', None), ('"redis"', None), (None, "yes")]
)
def test_a_wrong_setting_is_refused(tmp_path, monkeypatch, in_file, variable):
    (file := tmp_path / "onbudget.toml").write_text(setting(in_file))
    if variable:
        monkeypatch.setenv("ONBUDGET_INSTRUMENT", variable)
    with pytest.raises(ConfigError, match="instrument"):
        onbudget.load(file)


@pytest.mark.parametrize(
    ("in_file", "variable", "expected"),
    [(None, None, ALL), ("false", None, set()), ("true", "requests", REQUESTS)],
)
def test_the_setting_under_serve(serve, in_file, variable, expected):
    env = variable and {"ONBUDGET_INSTRUMENT": variable}
    server = serve(f"{__name__}:app", toml=setting(in_file), env=env)
    assert set(httpx2.get(server.url, timeout=30).text.split()) == expected
