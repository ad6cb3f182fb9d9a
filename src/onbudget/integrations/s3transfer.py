"""s3transfer, whose threads carry out boto3's `download_file`, `upload_file` and `copy`."""

from functools import partial
from typing import Any

from s3transfer.exceptions import RetriesExceededError
from s3transfer.tasks import Task

from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import current_deadline
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.web.calls import run_with
from onbudget.private_names import require

_SCOPE = "_onbudget_scope"


def install(patches: Patches) -> None:
    # The public `__call__` also holds the clean-up, such as aborting a multipart upload.
    require("s3transfer", (Task, "_execute_main"))
    patches.wrap(Task, "__init__", _create)
    patches.wrap(Task, "_execute_main", _execute, always=True)


def _create(create: Any, task: Any, /, *args: Any, **kwargs: Any) -> None:
    create(task, *args, **kwargs)
    setattr(task, _SCOPE, current_deadline.get())


def _execute(execute: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A queued task is never dropped, because its transfer would wait for it for ever."""
    work = partial(execute, task, *args, **kwargs)
    if (scope := getattr(task, _SCOPE, None)) is None:
        return work()
    try:
        return run_with(current_deadline, scope, work)
    except RetriesExceededError as error:
        if not isinstance(cut := error.last_exception, DeadlineExceeded):
            raise
    raise cut
