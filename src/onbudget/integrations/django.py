"""Django's ORM: its errors, its commits and its connections. The drivers stop the queries."""

from collections.abc import Callable
from typing import Any

from django.db import utils
from django.db.backends.base.base import BaseDatabaseWrapper

from onbudget.deadlines.blocks import deadline, detached
from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import note_commit
from onbudget.deadlines.wait_log import GRACE
from onbudget.deadlines.waits import SHORTEST_WAIT, Wait, deadline_error
from onbudget.errors import DeadlineExceeded

_Cut = deadline_error(utils.OperationalError)


def install(patches: Patches) -> None:
    patches.wrap(utils.DatabaseErrorWrapper, "__exit__", _translate)
    patches.wrap(BaseDatabaseWrapper, "commit", _commit)
    patches.wrap(BaseDatabaseWrapper, "connect", _connect)
    patches.wrap(BaseDatabaseWrapper, "close_if_health_check_failed", _check_health)
    patches.wrap(BaseDatabaseWrapper, "close_if_unusable_or_obsolete", _clean_up)


def _translate(translate: Any, errors: Any, kind: Any, error: Any, traceback: Any) -> Any:
    if not isinstance(error, DeadlineExceeded) or isinstance(error, _Cut):
        return translate(errors, kind, error, traceback)
    errors.wrapper.errors_occurred = True  # So Django tests the connection before it keeps it.
    raise _Cut(str(error), limit=error.limit, attempts=error.attempts) from error


def _commit(commit: Callable[[Any], None], database: Any) -> None:
    note_commit()
    commit(database)


def _connect(connect: Callable[[Any], None], database: Any) -> None:
    """Django would keep a connection whose time zone or role had not been set yet."""
    try:
        connect(database)
    except DeadlineExceeded:
        database.close()
        raise


def _check_health(check: Callable[[Any], None], database: Any) -> None:
    """With no time left the check would be refused, and Django would drop a good connection."""
    is_due = database.health_check_enabled and not database.health_check_done
    if not is_due or Wait("a health check").left() >= SHORTEST_WAIT:
        check(database)


def _clean_up(clean_up: Callable[[Any], None], database: Any) -> None:
    """The test of a connection after an error gets time of its own, however late the view ended."""
    if not database.errors_occurred:
        clean_up(database)
        return
    with detached(), deadline(GRACE):
        try:
            clean_up(database)
        except DeadlineExceeded:
            database.close()
