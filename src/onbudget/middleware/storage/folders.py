"""Where the embedded store lives."""

import os
from pathlib import Path
from urllib.parse import quote


def default_root() -> Path:
    """The folder that holds one folder for each app. It outlasts a reboot.

    The choice never depends on whether a folder can be written at the moment: to move on from a
    full or read-only one would be to forget its keys.
    """
    if os.path.isabs(state := os.environ.get("XDG_STATE_HOME", "")):
        return Path(state, "onbudget")
    home = Path(os.path.expanduser("~"))
    if os.path.isdir(home) and is_ours(home.stat()):
        return home / ".local" / "state" / "onbudget"
    return Path(f"/var/tmp/onbudget-{os.geteuid()}")  # A service account may have no home.


def app_folder(root: Path, name: str) -> Path:
    escaped = quote(name, safe="")
    return root / ("%2E" + escaped[1:] if escaped.startswith(".") else escaped)


def make_private(folder: Path) -> None:
    """Create an app's folder, and see that nobody else can read it or swap it for their own."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if not is_ours(folder.stat()) or not (is_ours(root := folder.parent.stat()) or not root.st_uid):
        raise PermissionError("the folder, or the one above it, belongs to another user")
    if (mode := folder.stat().st_mode) & 0o077:
        folder.chmod(mode & 0o700)


def is_ours(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.geteuid()
