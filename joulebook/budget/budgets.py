"""Adds up use over the account tree, and says where a budget stands."""

from calendar import monthrange
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import count
from typing import Any, Generic, TypeVar

from joulebook.core.accounts import Subtree
from joulebook.core.budgets import MONTHS, UNITS, Amounts, Budget, BudgetEntry, BudgetState, State
from joulebook.core.units import J_PER_KWH, known_sum
from joulebook.core.zones import utc_moment

Span = tuple[int, int]
Item = TypeVar("Item")

NOTHING = Amounts(0.0, 0.0, 0.0)
# Sums of parts can fall short of a limit that they meet exactly.
_ROUNDING = 1e-9
_SMALLEST = 1e-100  # keeps a share finite


def periods_up_to(budget: Budget, time_s: float, zone: tzinfo) -> list[Span]:
    """From the first to the one that holds that time, or is nearest to it."""
    found = []
    for period in _periods(budget, zone):
        found.append(period)
        if period[1] > time_s:
            break
    return found


def _periods(budget: Budget, zone: tzinfo) -> Iterator[Span]:
    start_s, last_s = budget.since_s, budget.until_s
    if budget.renews is not None:
        first = datetime.fromtimestamp(budget.since_s, zone)
        for months in count(MONTHS[budget.renews], MONTHS[budget.renews]):
            end_s = int(_months_later(first, months).timestamp())
            if last_s is not None and end_s >= last_s:
                break
            yield start_s, end_s
            start_s = end_s
    if last_s is not None:
        yield start_s, last_s


def _months_later(first: datetime, months: int) -> datetime:
    """Counted from the first, so that a 31st comes back after a short month."""
    year, month = divmod(first.year * 12 + first.month - 1 + months, 12)
    return first.replace(year=year, month=month + 1, day=min(first.day, monthrange(year, month + 1)[1]))


class ByHolder(Generic[Item]):
    """Finds what belongs to a budget without looking at the rest."""

    def __init__(self, rows: Iterable[tuple[str | None, str | None, str | None, float | None, Item]]) -> None:
        """Each row has a cluster, an account, a user, when its job started and an item."""
        self._of_account: dict[str | None, list[tuple[str | None, str | None, float | None, Item]]] = {}
        self._of_user: dict[str | None, list[tuple[str | None, str | None, float | None, Item]]] = {}
        for cluster, account, user, started_s, item in rows:
            self._of_account.setdefault(account, []).append((cluster, account, started_s, item))
            self._of_user.setdefault(user, []).append((cluster, account, started_s, item))

    def of(self, subtree: Subtree, user: str | None) -> Iterator[Item]:
        names = self._of_account if subtree.accounts is None else subtree.ever()
        of_accounts = (row for name in names for row in self._of_account.get(name, ()))
        rows = of_accounts if user is None else self._of_user.get(user, ())
        return (item for cluster, account, started_s, item in rows if subtree.holds(cluster, account, started_s))


def amounts_of(facility_j: float, co2e_g: float | None, cost: float | None) -> Amounts:
    if not facility_j:
        return NOTHING
    return Amounts(facility_j / J_PER_KWH, None if co2e_g is None else co2e_g / 1000, cost)


def total(parts: Iterable[Amounts]) -> Amounts:
    """The sum of what is known. It is unknown where nothing else is."""
    drawn = [part for part in parts if part != NOTHING]
    return Amounts(*map(known_sum, zip(*drawn))) if drawn else NOTHING


def times(amounts: Amounts, factor: float) -> Amounts:
    return Amounts(*(None if value is None else value * factor for value in amounts))


def limits_of(budget: Budget, periods: Sequence[Span], used_in: Callable[[Span], Amounts]) -> tuple[Amounts, Amounts]:
    """The limits of the last of these periods, and the part of them that was carried over."""
    carried = NOTHING
    for period in periods[:-1] if budget.carry_over else ():
        triples = zip(_granted(budget, period), carried, used_in(period))
        carried = Amounts(*(0 if a is None or used is None else max(a + (b or 0) - used, 0) for a, b, used in triples))
    pairs = list(zip(_granted(budget, periods[-1]), carried))
    limits = Amounts(*(None if own is None else own + (more or 0) for own, more in pairs))
    return limits, Amounts(*(None if own is None else more for own, more in pairs))


def used_share(limits: Amounts, used: Amounts) -> float | None:
    """Of the limit that is nearest to running out. A limit of 0 is used up."""
    pairs = [(limit, value) for limit, value in zip(limits, used) if limit == 0 or None not in (limit, value)]
    return max(((value or 0) / max(limit, _SMALLEST) if limit else 1.0 for limit, value in pairs), default=None)


def reached(share: float | None, thresholds: Iterable[float]) -> float | None:
    """The highest of the thresholds that the share has reached, 1 included."""
    return max((one for one in (*thresholds, 1.0) if share is not None and share >= one - _ROUNDING), default=None)


def state_at(share: float | None, thresholds: Iterable[float]) -> State:
    threshold = reached(share, thresholds)
    return "ok" if threshold is None else "exhausted" if threshold == 1 else "warning"


def entry_of(state: BudgetState, now_s: float) -> BudgetEntry:
    budget = state.budget or Budget(since_s=state.since_s, until_s=state.until_s, limits=state.limits)
    kinds = {"limit": state.limits, "used": state.used, "committed": state.committed}
    figures: dict[str, Any] = {
        f"{kind}_{unit}": value
        for kind, amounts in (kinds | {"left": state.left, "carried": state.carried}).items()
        for unit, value in zip(UNITS, amounts)
    }
    return BudgetEntry(
        account=state.account,
        user=state.user,
        cluster=state.cluster,
        state=state.state,
        since=utc_moment(state.since_s),
        until=utc_moment(state.until_s),
        in_force=state.since_s <= now_s < state.until_s,
        renews=budget.renews,
        carry_over=budget.carry_over,
        budget_since=utc_moment(budget.since_s),
        budget_until=None if budget.until_s is None else utc_moment(budget.until_s),
        used_share=state.used_share,
        runs_out=None if state.runs_out_s is None else utc_moment(state.runs_out_s),
        **figures,
    )


def _granted(budget: Budget, period: Span) -> Amounts:
    """A period that another followed keeps the limits with which it ended."""
    if period[1] == budget.until_s:
        return budget.limits
    return next((limits for replaced_s, limits in budget.earlier if replaced_s >= period[1]), budget.limits)
