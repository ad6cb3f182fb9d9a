"""Notice changed files, for `--reload`. uvicorn's reloader does the watching."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import uvicorn
from uvicorn.supervisors import ChangeReload

from onbudget.errors import ConfigError

_POLL = 0.2


@contextmanager
def watch(
    folders: Sequence[str], include: Sequence[str], exclude: Sequence[str], settings: Sequence[Path]
) -> Iterator[SimpleQueue[Path]]:
    """The files in `settings` are watched wherever they are."""
    for folder in folders:
        if not Path(folder).is_dir():
            raise ConfigError(f"Cannot watch {folder} for --reload: it is not a folder.")
    try:
        config = uvicorn.Config(
            "",
            log_config=None,
            workers=1,
            reload=True,
            reload_delay=0.01,
            reload_dirs=[*folders],
            reload_includes=[*include],
            reload_excludes=[*exclude],
        )
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(
            f'--reload-include and --reload-exclude take patterns such as "*.html". {error}.'
        ) from None
    # uvicorn compares these with absolute paths.
    config.reload_excludes += map(str, config.reload_dirs_excludes)
    reloader = ChangeReload(config, target=lambda sockets: None, sockets=[])
    changed: SimpleQueue[Path] = SimpleQueue()

    def collect() -> None:
        for paths in reloader:
            for path in paths or ():
                changed.put(path)

    stamps = {file: _stamp(file) for file in settings}

    def poll() -> None:
        while not reloader.should_exit.wait(_POLL):
            for file in settings:
                if (stamp := _stamp(file)) != stamps[file]:
                    stamps[file] = stamp
                    changed.put(file)

    threads = [threading.Thread(target=job, name="onbudget-reload") for job in (collect, poll)]
    for thread in threads:
        thread.start()
    try:
        yield changed
    finally:
        reloader.should_exit.set()
        for thread in threads:
            thread.join()


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size
