"""Check the private names that we use in another library, so that a change there is a clear error.

Each library has one `private.py`, or one call of `require`, that lists them and says why.
"""

import sys


def require(library: str, *owners: tuple[object, str]) -> None:
    """Each owner is a module, class or instance of `library`, with the names that it must have."""
    missing = [
        f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        for owner, names in owners
        for name in names.split()
        if not hasattr(owner, name)
    ]
    if missing:
        from importlib.metadata import version

        found = sys.version.split()[0] if library == "Python" else version(library)
        raise ImportError(
            f"onbudget does not work with {library} {found}, which has no "
            f"{', '.join(missing)}. Upgrade onbudget, or install another version of {library}."
        )
