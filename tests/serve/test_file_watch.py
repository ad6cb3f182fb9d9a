"""Which changes `--reload` reacts to."""

from pathlib import Path

import pytest

from onbudget import ConfigError
from onbudget.serve.file_watch import watch
from tests.conftest import eventually

FILES = ["a.py", "a.html", ".hidden.py", ".env", "gen/b.py", "gen/b.html"]


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ([], [], {"a.py", "gen/b.py"}),
        (["*.html", ".env"], ["gen"], {"a.py", "a.html", ".env"}),
        (["*.html"], ["*.py", "b.*"], {"a.html"}),
    ],
)
def test_patterns_choose_the_files(tmp_path, monkeypatch, include, exclude, expected):
    monkeypatch.chdir(tmp_path)
    Path("gen").mkdir()
    changes, seen = watch(["."], [*include, "last"], exclude, []), set()
    next(changes)
    for name in [*FILES, "last"]:
        Path(name).touch()
    eventually(lambda: seen.update(next(changes)) or tmp_path / "last" in seen)
    changes.close()
    assert {path.relative_to(tmp_path).as_posix() for path in seen} == {*expected, "last"}


def test_an_absolute_pattern_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="take patterns such as"):
        next(watch([str(tmp_path)], [f"{tmp_path}/*.html"], [], []))
