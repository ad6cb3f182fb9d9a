"""Notice changed files, for `--reload`. uvicorn's reloader does the watching."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import uvicorn
from uvicorn.supervisors import ChangeReload

from onbudget.core.errors import ConfigError


@contextmanager
def watch(
    folders: Sequence[str], include: Sequence[str], exclude: Sequence[str]
) -> Iterator[SimpleQueue[Path]]:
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

    thread = threading.Thread(target=collect, name="onbudget-reload")
    thread.start()
    try:
        yield changed
    finally:
        reloader.should_exit.set()
        thread.join()
