import json
from contextlib import closing

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from onbudget import ConfigError
from onbudget.cli.main import app
from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import SqliteKeyStore
from tests.middleware.idempotency.test_contract import new_claim


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keys(*arguments):
    return CliRunner().invoke(app, ["keys", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("on_redis", [False, True])
def test_a_key_that_two_callers_have_is_released_for_one(request, tmp_path, name, on_redis):
    url = request.getfixturevalue("shared_redis").url if on_redis else None
    settings = f'[server]\nname = "{name}"\nstore = "{url or "embedded"}"\nstore_dir = "here"'
    (tmp_path / "onbudget.toml").write_text(settings)
    store = RedisKeyStore(url, name) if url else SqliteKeyStore(tmp_path / "here" / name)
    with closing(store):
        for caller in (None, "c0ffee"):
            store.acquire(claim := replace(new_claim(), id=f"{caller}:k", caller=caller))
            store.finish(claim, None)
    with pytest.raises(ConfigError, match="--caller"):
        keys("release", "k")
    assert keys("release", "k", "--caller", "-").exit_code == 0
    assert json.loads(keys("list", "--json").stdout)["unknown"] == [
        {
            "key": "k",
            "request": "POST /orders",
            "started": "1970-01-01T00:00:01+00:00",
            "name": name,
            "caller": "c0ffee",
        }
    ]


def test_looking_creates_nothing(tmp_path):
    assert keys("list").stdout.startswith("No write has an unknown outcome")
    assert keys("release", "k").exit_code == 1
    with pytest.raises(ConfigError, match="no store named 'ordres'"):
        keys("list", "--name", "ordres")
    assert not list(tmp_path.iterdir())


def test_a_store_that_cannot_be_read_is_bad_input(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "keys.sqlite").write_text("Not what it says it is, by a long way.")
    with pytest.raises(ConfigError, match="not a database"):
        keys("list", "--store-dir", ".")
