"""Give a retry the new signature that the user's auth has made for it."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from onbudget.http.semantics import KEY_HEADER


def replace_signature(
    headers: MutableMapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> bool:
    """Apply to `headers` the change that auth has made to its own headers, from `old` to `new`.

    It returns `False` and changes nothing if auth has made a new key, which would be a new write,
    or if the user has replaced one of auth's headers, perhaps to call as somebody else.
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
