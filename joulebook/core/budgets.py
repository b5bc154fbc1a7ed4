"""Budgets as they are set, and as they stand. They count facility energy."""

from datetime import datetime, tzinfo
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from joulebook.core.accounts import Subtree
from joulebook.core.errors import UsageError
from joulebook.core.settings.clusters import CLUSTER_NAME, not_a_name
from joulebook.core.text import encodable, printable
from joulebook.core.zones import parse_time

BUDGETS_PATH = "/api/v1/budgets"
USER_BUDGETS_PATH = "/api/v1/user-budgets"
BUDGET_CHANGES_PATH = "/api/v1/budget-changes"

State = Literal["ok", "warning", "exhausted"]
Renewal = Literal["month", "quarter", "year"]
MONTHS: dict[Renewal, int] = {"month": 1, "quarter": 3, "year": 12}
Unit = Literal["kwh", "co2e_kg", "cost"]
UNITS: tuple[Unit, ...] = ("kwh", "co2e_kg", "cost")

MAX_LIMIT = 1e15
MAX_NAME_CHARACTERS = 256
MAX_REASON_CHARACTERS = 1000
MAX_BUDGETS_AT_ONCE = 20_000
LAST_TIME_S = 7_258_118_400  # the start of the year 2200

Limit = Annotated[float, Meta(ge=0, le=MAX_LIMIT)]


class Amounts(NamedTuple):
    """None where there is no such limit, or where the amount is unknown."""

    kwh: float | None = None
    co2e_kg: float | None = None
    cost: float | None = None


class BudgetKey(NamedTuple):
    account: str | None
    user: str | None
    since_s: int
    until_s: int | None
    cluster: str | None = None


class Budget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For an account and those below it, for a user, or for a user's jobs in an account."""

    account: str | None = None
    user: str | None = None
    cluster: str | None = None  # None: it spans them all
    since_s: int
    until_s: int | None = None  # exclusive; only a budget that renews can do without
    renews: Renewal | None = None
    carry_over: bool = False
    limits: Amounts
    # (replaced_s, limits), oldest first: a top-up must not change what past periods carried over.
    earlier: tuple[tuple[int, Amounts], ...] = ()

    @property
    def key(self) -> BudgetKey:
        return BudgetKey(self.account, self.user, self.since_s, self.until_s, self.cluster)


class BudgetState(Struct, frozen=True, kw_only=True):
    """One period of one budget. Its limits include what was carried over."""

    account: str | None  # None for a user's budget over all accounts
    user: str | None = None
    cluster: str | None = None
    state: State
    since_s: int
    until_s: int
    accounts: Subtree = Subtree()  # `account` and those below it
    budget: Budget | None = None
    limits: Amounts
    used: Amounts
    committed: Amounts = Amounts()  # what running jobs are expected to draw yet in this period
    carried: Amounts = Amounts()
    used_share: float | None = None  # of the limit that is nearest to running out
    runs_out_s: float | None = None  # None if it lasts the period, or has run out

    @property
    def left(self) -> Amounts:
        pairs = zip(self.limits, self.used)
        return Amounts(*(None if limit is None or used is None else max(limit - used, 0) for limit, used in pairs))


class BudgetEntry(Struct, frozen=True, kw_only=True):
    """One period of one budget, as the API and `budget show` give it."""

    account: str | None
    user: str | None
    cluster: Annotated[str | None, Meta(description="Null if it spans all clusters.")] = None
    state: State
    since: datetime
    until: datetime
    in_force: bool
    renews: Renewal | None
    carry_over: bool
    budget_since: Annotated[datetime, Meta(description="With budget_until, what names the budget in a PUT.")]
    budget_until: datetime | None
    limit_kwh: float | None
    used_kwh: float
    committed_kwh: float | None
    left_kwh: float | None
    carried_kwh: float | None
    limit_co2e_kg: float | None
    used_co2e_kg: float | None
    committed_co2e_kg: float | None
    left_co2e_kg: float | None
    carried_co2e_kg: float | None
    limit_cost: float | None
    used_cost: float | None
    committed_cost: float | None
    left_cost: float | None
    carried_cost: float | None
    used_share: float | None
    runs_out: Annotated[datetime | None, Meta(description="Null if it lasts the period, or has run out.")]

    def amounts(self, kind: Literal["limit", "used", "committed", "left", "carried"]) -> Amounts:
        return Amounts(*(getattr(self, f"{kind}_{unit}") for unit in UNITS))


class BudgetList(Struct, frozen=True):
    budgets: list[BudgetEntry]
    currency: str | None = None
    notes: list[str] = []


class BudgetTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What an administrator sends. Times are ISO 8601, in the site's zone unless they have an offset."""

    account: str | None = None
    user: str | None = None
    cluster: Annotated[str | None, Meta(description="Without it, the budget spans all clusters.")] = None
    since: Annotated[str, Meta(max_length=64, examples=["2026-01-01"])]
    until: Annotated[str, Meta(max_length=64, examples=["2027-01-01"])] | None = None
    kwh: Limit | None = None
    co2e_kg: Limit | None = None
    cost: Limit | None = None
    renews: Renewal | None = None
    carry_over: bool = False
    reason: Annotated[str, Meta(max_length=MAX_REASON_CHARACTERS)] | None = None


class BudgetBatch(Struct, frozen=True, forbid_unknown_fields=True):
    budgets: Annotated[list[BudgetTerms], Meta(max_length=MAX_BUDGETS_AT_ONCE)]


class BudgetChange(Struct, frozen=True, kw_only=True):
    time: datetime
    by: str
    reason: str | None
    action: Literal["set", "replace", "delete"]
    account: str | None
    user: str | None
    cluster: str | None = None
    since: datetime
    until: datetime | None
    renews: Renewal | None
    carry_over: bool
    kwh: float | None
    co2e_kg: float | None
    cost: float | None
    previous_kwh: float | None
    previous_co2e_kg: float | None
    previous_cost: float | None


class BudgetChanges(Struct, frozen=True):
    changes: list[BudgetChange]


def holder_name(account: str | None, user: str | None, cluster: str | None = None) -> str:
    place = f" on {cluster}" if cluster else ""
    if user is None:
        return f"account {account}{place}"
    return f"user {user}{place}" if account is None else f"user {user} in account {account}{place}"


def parse_edge(text: str, zone: tzinfo) -> int:
    time_s = parse_time(text, zone)
    if not 0 <= time_s < LAST_TIME_S:
        raise UsageError(f"{text!r} is not in the years from 1970 to 2199.")
    return int(time_s)


def check_key(key: BudgetKey) -> None:
    if key.account is None and key.user is None:
        raise UsageError("a budget needs an account, a user, or both.")
    for name in (key.account, key.user):
        if name is not None and not (0 < len(name) <= MAX_NAME_CHARACTERS and _is_plain(name)):
            raise UsageError(f"{name[:40]!r} is not the name of an account or a user.")
    if key.cluster is not None and not CLUSTER_NAME.fullmatch(key.cluster):
        raise UsageError(f"{not_a_name(key.cluster)}.")
    if not all(0 <= time_s < LAST_TIME_S for time_s in (key.since_s, key.until_s or 0)):
        raise UsageError("since and until must lie in the years from 1970 to 2199.")
    if key.until_s is not None and key.until_s <= key.since_s:
        raise UsageError("since must be before until, which is exclusive.")


def check_budget(budget: Budget) -> None:
    check_key(budget.key)
    if budget.until_s is None and budget.renews is None:
        raise UsageError("a budget that does not renew needs an end. Give until.")
    if budget.carry_over and budget.renews is None:
        raise UsageError("only a budget that renews can carry over. Say whether by month, quarter or year.")
    if budget.limits == Amounts():
        raise UsageError("a budget needs a limit in kWh, in kg of CO₂e or in money.")
    if not all(limit is None or 0 <= limit <= MAX_LIMIT for limit in budget.limits):
        raise UsageError(f"a limit must be a number from 0 to {MAX_LIMIT:g}.")


def budget_of(terms: BudgetTerms, zone: tzinfo) -> Budget:
    budget = Budget(
        account=terms.account,
        user=terms.user,
        cluster=terms.cluster,
        since_s=parse_edge(terms.since, zone),
        until_s=None if terms.until is None else parse_edge(terms.until, zone),
        renews=terms.renews,
        carry_over=terms.carry_over,
        limits=Amounts(terms.kwh, terms.co2e_kg, terms.cost),
    )
    check_budget(budget)
    return budget


def kept_reason(reason: str | None) -> str | None:
    if reason and len(reason) > MAX_REASON_CHARACTERS:
        raise UsageError(f"the reason is longer than {MAX_REASON_CHARACTERS:,} characters. Shorten it.")
    return encodable(printable(" ".join((reason or "").split()))) or None


def _is_plain(name: str) -> bool:
    return name.isprintable() and name == name.strip() and "/" not in name and name not in (".", "..")
