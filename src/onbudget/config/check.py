"""The arithmetic of a configuration: do the calls fit the budgets, and the budgets the server?"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from onbudget.client.pool_settings import Pool
from onbudget.config.settings import RouteSettings, ServerSettings
from onbudget.durations import format_duration
from onbudget.retries.call import SHORTEST_ATTEMPT
from onbudget.retries.policy import Policy
from onbudget.retries.quota import MAXIMUM

Level = Literal["ok", "warning", "fail"]
_SERVER = "[server]"


class Finding(NamedTuple):
    level: Level
    check: Literal["budget", "rung", "grace", "idle", "load"]
    message: str


class Span(NamedTuple):
    """An attempt or a pause, in seconds from the start of a call whose attempts all time out."""

    name: str
    start: float
    end: float


class Section(NamedTuple):
    """What was found of the server, or of one dependency and the budget it was held against."""

    place: str
    findings: list[Finding]
    budget: float
    timeline: tuple[Span, ...] = ()


def audit(
    server: ServerSettings,
    routes: Mapping[str, RouteSettings],
    dependencies: Mapping[str, tuple[Policy, Pool]],
) -> list[Section]:
    budgets = {_SERVER: server.budget}
    budgets |= {
        f'[routes."{_printable(name)}"]': route.budget
        for name, route in routes.items()
        if route.budget is not None
    }
    sections = [
        Section(_SERVER, [_grace(*entry, server) for entry in budgets.items()], server.budget)
    ]
    for name, (policy, pool) in dependencies.items():
        home = _home(policy, budgets)
        findings = [
            *_budgets(policy, budgets, home),
            *_rungs(policy, budgets[home]),
            _idle(pool, server),
            _load(policy, max(budgets.values()), server.rate),
        ]
        place = f"[dependencies.{_printable(name)}]"
        sections.append(Section(place, findings, budgets[home], tuple(_timeline(policy))))
    return sections


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)[1:-1]


def _grace(place: str, budget: float, server: ServerSettings) -> Finding:
    grace = f"shutdown_grace ({format_duration(server.shutdown_grace)})"
    subject = f"The budget of {place} ({format_duration(budget)})"
    if budget <= server.shutdown_grace:
        return Finding("ok", "grace", f"{subject} fits in {grace}.")
    if budget == math.inf:
        return Finding(
            "warning", "grace", f"{place} has no budget, so a shutdown ends it at {grace}."
        )
    remedy = "so a shutdown can cut requests that are on time. Raise the grace, or lower the budget"
    return Finding("fail", "grace", f"{subject} is over {grace}, {remedy}.")


def _pauses(policy: Policy, attempt: int) -> float:
    """The longest pauses before `attempt`, added up. The doubling has stopped by the 34th."""
    doubling = sum(policy.longest_pause(number) for number in range(2, min(attempt, 34) + 1))
    return doubling + max(attempt - 34, 0) * policy.longest_pause(35)


def _start(policy: Policy, attempt: int, jitter: float = 1.0) -> float:
    """When `attempt` starts if all before it time out. A hedge starts with no pause."""
    if policy.timeouts:
        waited = sum(policy.timeouts[: attempt - 1])
    else:
        waited = (attempt - 1) * min(policy.header_limit, policy.call_limit)
    return round(waited + (0 if policy.hedge else _pauses(policy, attempt) * jitter), 9)


def _end(policy: Policy, attempt: int) -> float:
    limit = policy.timeouts[attempt - 1] if policy.timeouts else policy.header_limit
    return round(min(_start(policy, attempt) + limit, policy.call_limit), 9)


def _longest_call(policy: Policy) -> float:
    # With no ladder, only the total bounds the response's body.
    if policy.timeouts or policy.header_timeout is not None:
        return _end(policy, policy.max_attempts)
    return policy.call_limit


def _timeline(policy: Policy, most: int = 8) -> Iterator[Span]:
    by_default = policy.timeouts is None and policy.header_timeout is None
    for attempt in range(1, min(policy.max_attempts, most) + 1):
        if (start := _start(policy, attempt)) >= policy.call_limit:
            return
        if attempt > 1 and start > _end(policy, attempt - 1):
            yield Span("backoff", _end(policy, attempt - 1), start)
        # The default header timeout cuts only if an equally long retry can follow.
        retry_ends = _start(policy, attempt + 1) + policy.header_limit
        uncut = by_default and (attempt == policy.max_attempts or retry_ends > policy.call_limit)
        end = _end(policy, policy.max_attempts if policy.hedge else attempt)
        if (end := policy.call_limit if uncut else end) < math.inf:
            yield Span(f"attempt {attempt}", start, end)
        if uncut:
            return


def _home(policy: Policy, budgets: Mapping[str, float]) -> str:
    """The place whose budget the calls must fit.

    The file does not say which routes call a dependency, so any may, under the server's budget.
    A `total` that only a route's budget can hold says that the dependency is for that route.
    """
    if policy.total is None or _longest_call(policy) <= budgets[_SERVER]:
        return _SERVER
    holding = [place for place, budget in budgets.items() if policy.total <= budget]
    return min(holding, key=budgets.__getitem__, default=_SERVER)


def _budgets(policy: Policy, budgets: Mapping[str, float], home: str) -> Iterator[Finding]:
    longest = _longest_call(policy)
    chosen = any((policy.timeouts, policy.total, policy.header_timeout))
    takes = f"A call can take {format_duration(longest)}{'' if chosen else ' by default'}"
    if longest == math.inf:
        takes = "A call has no limit of its own"
    for place, budget in budgets.items():
        subject = f"the budget of {place} ({format_duration(budget)})"
        if longest <= budget:
            left = f"{format_duration(budget - longest)} of" if budget < math.inf else "all of"
            if place == home:
                yield Finding("ok", "budget", f"{takes}, which leaves {left} {subject}.")
        elif place != home:
            yield Finding("warning", "budget", f"{takes}, over {subject}. There it is cut short.")
        elif not chosen or longest == math.inf:
            remedy = "One hung attempt can use all of it: set timeouts"
            yield Finding("warning", "budget", f"{takes}, over {subject}. {remedy}.")
        else:
            remedy = "Shorten the timeouts or the backoff, or raise the budget"
            if longest <= max(budgets.values()):
                remedy += ". If only routes with a longer budget make this call, give it a total"
            over = format_duration(longest - budget)
            yield Finding("fail", "budget", f"{takes}, {over} over {subject}. {remedy}.")


def _first_without_room(policy: Policy, limit: float, *, timing_out: bool) -> int:
    """The first attempt that cannot start within `limit`, even after the shortest pauses."""

    def too_late(attempt: int) -> bool:
        start = _start(policy, attempt, 0.5) if timing_out else _pauses(policy, attempt) / 2
        return round(limit - start, 9) < SHORTEST_ATTEMPT

    return 1 + bisect_left(range(1, min(policy.max_attempts, 2**62) + 1), True, key=too_late)


def _rungs(policy: Policy, budget: float) -> Iterator[Finding]:
    limit = min(budget, policy.call_limit)
    key = f"{'budget' if budget <= policy.call_limit else 'total'} ({format_duration(limit)})"
    never = _first_without_room(policy, limit, timing_out=False)
    late = _first_without_room(policy, limit, timing_out=True)
    if never <= policy.max_attempts:
        cause = f"the pauses before it use up the {key}" if never > 1 else f"the {key} is too short"
        level: Level = "fail" if policy.timeouts or policy.attempts else "warning"
        yield Finding(level, "rung", f"Attempt {never} can never run: {cause}.")
    elif policy.timeouts and late <= policy.max_attempts:
        # A total that ends a ladder early can be meant: later rungs then serve quick failures.
        meant = policy.call_limit <= budget and policy.timeouts[0] < limit
        yield Finding(
            "warning" if meant else "fail",
            "rung",
            f"Rung {late} can never run after timeouts, only after quick failures: "
            f"the rungs before it use up the {key}.",
        )


def _idle(pool: Pool, server: ServerSettings) -> Finding:
    ours = f"The client's idle_timeout ({format_duration(pool.idle_timeout)})"
    theirs = f"the server's ({format_duration(server.idle_timeout)})"
    if pool.idle_timeout < server.idle_timeout or server.idle_timeout == math.inf:
        return Finding("ok", "idle", f"{ours} is under {theirs}.")
    return Finding(
        "fail",
        "idle",
        f"{ours} is not under {theirs}. A dependency that runs with these settings can close a "
        "connection just as a request is sent on it. Lower idle_timeout here.",
    )


def _load(policy: Policy, budget: float, rate: float | None) -> Finding:
    most = _first_without_room(policy, min(budget, policy.call_limit), timing_out=False) - 1
    if most <= 1:
        return Finding("ok", "load", "A call is sent once, so retries add no load.")
    worst = f"At worst a call makes {most} attempts"
    if rate is not None:
        worst += f": {rate * most:g} a second, at one call a request and the server's rate"
    if policy.retry_quota == math.inf:
        remedy = "With no retry quota, an outage keeps it there. Remove retry_quota = inf"
        return Finding("warning", "load", f"{worst}. {remedy}.")
    return Finding(
        "ok",
        "load",
        f"{worst}. Once {MAXIMUM:g} saved retries are spent, the quota holds that to "
        f"{min(1 + policy.retry_quota, most):g} a call, and to about one in an outage.",
    )
