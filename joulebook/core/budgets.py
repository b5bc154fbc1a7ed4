"""Budgets as they are set, and as they stand. They count facility energy."""

from collections.abc import Mapping
from datetime import datetime, tzinfo
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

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
TERMS = (*UNITS, "renews", "carry_over")  # what can change without making it another budget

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
    unstated: tuple[str, ...] = ()  # of one that is being set: the TERMS that stay as they are

    @property
    def stated(self) -> dict[str, Any]:
        terms = zip(TERMS, (*self.limits, self.renews, self.carry_over))
        return {term: value for term, value in terms if term not in self.unstated}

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
    """What an administrator sends. Times are ISO 8601, in the site's zone unless they have an offset.

    A limit, `renews` or `carry_over` that is left out stays as it is. Null removes a limit, or ends the renewals.
    """

    account: str | None = None
    user: str | None = None
    cluster: Annotated[str | None, Meta(description="Without it, the budget spans all clusters.")] = None
    since: Annotated[str, Meta(max_length=64, examples=["2026-01-01"])]
    until: Annotated[str, Meta(max_length=64, examples=["2027-01-01"])] | None = None
    kwh: Limit | UnsetType | None = UNSET
    co2e_kg: Limit | UnsetType | None = UNSET
    cost: Limit | UnsetType | None = UNSET
    renews: Renewal | UnsetType | None = UNSET
    carry_over: bool | UnsetType = UNSET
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
    """As far as it is stated."""
    check_key(budget.key)
    never_renews = budget.renews is None and "renews" not in budget.unstated
    if budget.until_s is None and never_renews:
        raise UsageError("a budget that does not renew needs an end. Give until.")
    if budget.carry_over and never_renews:
        raise UsageError("only a budget that renews can carry over. Say whether by month, quarter or year.")
    if budget.limits == Amounts() and set(budget.unstated).isdisjoint(UNITS):
        raise UsageError("a budget needs a limit in kWh, in kg of CO₂e or in money.")
    if not all(limit is None or 0 <= limit <= MAX_LIMIT for limit in budget.limits):
        raise UsageError(f"a limit must be a number from 0 to {MAX_LIMIT:g}.")


def budget_of(terms: BudgetTerms, zone: tzinfo) -> Budget:
    until_s = None if terms.until is None else parse_edge(terms.until, zone)
    key = BudgetKey(terms.account, terms.user, parse_edge(terms.since, zone), until_s, terms.cluster)
    return stated_budget(key, {term: value for term in TERMS if (value := getattr(terms, term)) is not UNSET})


def stated_budget(key: BudgetKey, terms: Mapping[str, Any]) -> Budget:
    budget = Budget(
        **key._asdict(),
        renews=terms.get("renews"),
        carry_over=terms.get("carry_over", False),
        limits=Amounts(*map(terms.get, UNITS)),
        unstated=tuple(term for term in TERMS if term not in terms),
    )
    check_budget(budget)
    return budget


def completed(budget: Budget, old: Budget | None) -> Budget:
    """With what it leaves unstated taken from the one that it replaces."""
    kept = old.stated if old else dict.fromkeys(TERMS) | {"carry_over": False}
    if not (kept | budget.stated)["renews"]:
        kept["carry_over"] = False
    return replace(stated_budget(budget.key, kept | budget.stated), earlier=budget.earlier)


def kept_reason(reason: str | None) -> str | None:
    if reason and len(reason) > MAX_REASON_CHARACTERS:
        raise UsageError(f"the reason is longer than {MAX_REASON_CHARACTERS:,} characters. Shorten it.")
    return encodable(printable(" ".join((reason or "").split()))) or None


def _is_plain(name: str) -> bool:
    return name.isprintable() and name == name.strip() and "/" not in name and name not in (".", "..")
