"""The folders of the embedded store. The root holds one folder for each app.

The pytest plugin imports this file, so it must not load Starlette.
"""

import atexit
import os
import secrets
import shutil
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import quote

test_processes: set[int] = set()
"""The pytest plugin adds its process id. A server that a test forks has another id."""


def default_root() -> Path:
    """A root that survives a reboot.

    The choice does not depend on whether the folder can be written now. If we left a full or
    read-only folder for another one, we would forget its keys.
    """
    if os.path.isabs(state := os.environ.get("XDG_STATE_HOME", "")):
        return Path(state, "onbudget")
    home = Path(os.path.expanduser("~"))
    if os.path.isdir(home) and is_ours(home.stat()):
        return home / ".local" / "state" / "onbudget"
    return Path(f"/var/tmp/onbudget-{os.geteuid()}")  # A service account may have no home.


@cache
def temporary_root() -> Path:
    """A root that is created with the first key, and removed when this process exits."""
    root, pid = Path(tempfile.gettempdir(), f"onbudget-{secrets.token_hex(8)}"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # A forked child also runs this.
            shutil.rmtree(root, ignore_errors=True)

    return root


def app_folder(root: Path, name: str) -> Path:
    escaped = quote(name, safe="")
    return root / ("%2E" + escaped[1:] if escaped.startswith(".") else escaped)


def make_private(folder: Path) -> None:
    """Create an app's folder, and make sure that no other user can read it or replace it."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if not is_ours(folder.stat()) or not (is_ours(root := folder.parent.stat()) or not root.st_uid):
        raise PermissionError("the folder, or the one above it, belongs to another user")
    if (mode := folder.stat().st_mode) & 0o077:
        folder.chmod(mode & 0o700)


def is_ours(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.geteuid()
