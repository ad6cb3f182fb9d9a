"""Find changed files for `--reload`. The patterns mean the same as in uvicorn."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import watchfiles

from onbudget.errors import ConfigError

_DEFAULT_EXCLUDES = {".*", ".py[cod]", ".sw.*", "~*"}
_poll = partial(watchfiles.watch, rust_timeout=1, yield_on_timeout=True)


def watch(
    folders: Sequence[str], include: Sequence[str], exclude: Sequence[str], settings: Sequence[Path]
) -> Iterator[set[Path]]:
    """Yield the files that have changed since the last step, without waiting for a change.

    The first step starts to watch. The files in `settings` are watched wherever they are.
    """
    for folder in folders:
        if not Path(folder).is_dir():
            raise ConfigError(f"Cannot watch {folder} for --reload: it is not a folder.")
    roots, ignored = {Path(f).resolve() for f in folders} | _folders(include), _folders(exclude)
    includes = [each for each in {"*.py", *include} - {*exclude} if not Path(each).is_dir()]
    excludes = _DEFAULT_EXCLUDES.difference(include).union(exclude)
    excludes = {each for each in excludes if not Path(each).is_dir()}

    def is_watched(path: Path) -> bool:
        matches = [pattern for pattern in includes if path.match(pattern)]
        is_excluded = not ignored.isdisjoint(path.parents) or any(map(path.match, excludes))
        # A file that is included by its exact name, such as ".env", is never excluded.
        return any(not is_excluded or str(path).endswith(pattern) for pattern in matches)

    versions = {file: _version(file) for file in settings}
    for changes in _poll(*roots, watch_filter=None, ignore_permission_denied=True):
        before, versions = versions, {file: _version(file) for file in settings}
        changed = {file for file in settings if versions[file] != before[file]}
        yield changed.union(filter(is_watched, (Path(name) for _, name in changes)))


def _folders(patterns: Iterable[str]) -> set[Path]:
    paths: list[Path] = []
    try:
        for pattern in {*patterns} - {".*"}:  # That pattern is meant for files.
            paths += [Path(pattern)] if Path(pattern).is_dir() else Path().glob(pattern)
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(
            f'--reload-include and --reload-exclude take patterns such as "*.html". {error}.'
        ) from None
    return {path.resolve() for path in paths if path.is_dir()}


def _version(file: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return ()
