"""Recognise the app that Starlette passes to a middleware from `add_middleware`."""

from gc import get_referents
from types import CellType, FunctionType

from onbudget.middleware import frameworks


def is_inside_starlette(app: object) -> bool:
    """Whether `app` is Starlette's `ExceptionMiddleware`, or other middleware around that."""
    todo, seen = [app], {}
    while todo:
        part = todo.pop()
        if frameworks.is_a(part, "starlette.middleware.exceptions", "ExceptionMiddleware"):
            return True
        if id(part) not in seen and not (frameworks.is_starlette(part) or isinstance(part, type)):
            seen[id(part)] = part
            todo += _callables_in(part)
    return False


def _callables_in(wrapper: object) -> list[object]:
    """A middleware may keep its app in any attribute or slot, in a closure or in a `partial`."""
    found: list[object] = []
    # Only the closure of a function counts, since its globals may hold any app.
    for held in get_referents(wrapper.__closure__ if type(wrapper) is FunctionType else wrapper):
        found += get_referents(held) if type(held) in (dict, tuple, CellType) else [held]
    return [each for each in found if callable(each)]
