"""Give a retry the new signature that the user's auth has made for it."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from onbudget.http.semantics import KEY_HEADER


def replace_signature(
    headers: MutableMapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> bool:
    """Change the `headers` that were sent as auth has changed its own, from `old` to `new`.

    It refuses if auth has made another key, which would be another write, or if the user has
    replaced a header of auth's, which may be to call as somebody else.
    """
    changed = [name for name in (*old, *new) if old.get(name) != new.get(name)]
    key = KEY_HEADER.lower()
    if any(name.lower() == key or headers.get(name) != old.get(name) for name in changed):
        return False
    for name in changed:
        if name in new:
            headers[name] = new[name]
        else:
            headers.pop(name, None)
    return True
