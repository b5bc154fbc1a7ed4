"""Turns shares and budgets into each user's standing, and decides which values to move in the manager."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.accounts import NEUTRAL_FACTOR, ROOT_ACCOUNT, Association, Share
from joulebook.core.budgets import BudgetState, holder_name
from joulebook.core.feedback import NO_JOBS, Claim, Move, Position, Reason
from joulebook.core.grouping import grouped
from joulebook.core.settings import Settings

_OF_EXHAUSTION: dict[str, Reason] = {
    "hold": "budget-held",
    "deprioritise": "budget-deprioritised",
    "warn": "budget-exhausted",
}


class Wish(NamedTuple):
    value: str | None
    reason: str = ""
    replaces_theirs: bool = False  # whether a value that someone else set beforehand gives way, to be put back later


# None: joulebook has no business there any more, and puts back what it found.
Wishes = Callable[[str, Position], Wish | None]


class Plan(Struct):
    moves: list[Move] = []
    claims: dict[str, Claim] = {}  # new or changed
    ended: list[str] = []  # claims to forget
    left_alone: list[str] = []  # targets whose value is someone else's
    unreadable: list[str] = []  # claimed targets that cannot be looked at now


def plan_moves(
    positions: Mapping[str, Position], claims: Mapping[str, Claim], wishes: Wishes | None, restoring_reason: str
) -> Plan:
    """With no `wishes`, it undoes."""
    plan = Plan(ended=[target for target in claims if target not in positions])
    for target, position in positions.items():
        claim = claims.get(target)
        if claim is None and (claim := _inherited(position, claims)):
            plan.claims[target] = claim
        if not position.readable:
            if claim and not claim.by_hand:
                plan.unreadable.append(target)
            continue
        wish = wishes(target, position) if wishes else None
        if claim and (claim.by_hand or claim.value != position.value):
            if wishes and wish is None:
                plan.ended.append(target)
                continue
            if not claim.by_hand:
                plan.claims[target] = replace(claim, by_hand=True)
            plan.left_alone.append(target)
        elif wish is None:
            if claim:
                plan.moves.append(Move(target, position, claim.found, restoring_reason))
        elif claim is None and position.value is not None and not wish.replaces_theirs:
            plan.left_alone.append(target)
        elif wish.value != position.value:
            plan.moves.append(Move(target, position, wish.value, wish.reason))
    return plan


def _inherited(position: Position, claims: Mapping[str, Claim]) -> Claim | None:
    """A task that is split off from an array takes the array's value with it, and may be out of sight by then."""
    source = claims.get(position.copied_from or "")
    if source is None or source.by_hand or (position.readable and position.value != source.value):
        return None
    return source


_Place = tuple[str | None, str | None, str | None]  # user, account and cluster


class Standing(Struct, frozen=True):
    """The same for all of one user's jobs in one account."""

    factor: float
    site_factor: int
    held: bool
    reasons: tuple[Reason, ...]
    share: Share | None
    exhausted: tuple[BudgetState, ...]
    summary: str  # for the journal


class Standings:
    def __init__(
        self, shares: Sequence[Share], budgets: Sequence[BudgetState], tree: Sequence[Association], settings: Settings
    ) -> None:
        self.budgets = budgets
        self.exhausted = _exhausted(budgets)
        self.settings = settings
        self.parents = {one.account: one.parent for one in tree if one.user is None}
        self._shares: dict[_Place, Share] = {(one.user, one.account, one.cluster): one for one in shares}
        self._shares_anywhere: dict[tuple[str | None, str | None], Share] = {
            (one.user, one.account): one for one in shares
        }
        listed = (settings.cluster, *(one.name for one in settings.clusters))
        self._ranked_apart = {*listed, *(one.cluster for one in shares)} - {None}
        self._budgets = grouped(budgets, lambda budget: (budget.user, budget.account))
        self._known: dict[_Place, Standing] = {}

    def of(self, user: str | None, account: str | None, cluster: str | None) -> Standing:
        if (standing := self._known.get((user, account, cluster))) is None:
            standing = self._known[user, account, cluster] = self._standing(user, account, cluster)
        return standing

    def lineage(self, account: str | None) -> list[str]:
        """The account and those above it."""
        line: list[str] = []
        while account is not None and account not in line:
            line.append(account)
            account = self.parents.get(account)
        return line if ROOT_ACCOUNT in line else [*line, ROOT_ACCOUNT]

    def account_budgets(self, account: str | None) -> list[BudgetState]:
        return [budget for name in self.lineage(account) for budget in self._budgets.get((None, name), ())]

    def user_budgets(self, user: str | None, account: str | None) -> list[BudgetState]:
        names = [*self.lineage(account), None] if user else []
        return [budget for name in names for budget in self._budgets.get((user, name), ())]

    def site_factor_wish(self, position: Position, cluster: str, *, stale: bool) -> Wish:
        table, standing = self.settings.feedback, self.of(position.user, position.account, cluster)
        now, wanted = int(position.value or 0), standing.site_factor
        is_placed = position.value is not None and table.site_factor_min < now <= table.site_factor_max
        is_slight = abs(wanted - now) < table.min_change * (table.site_factor_max - table.site_factor_min)
        if (stale and wanted < now) or (is_placed and is_slight and wanted != table.site_factor_min):
            return Wish(position.value)
        return Wish(str(wanted) if wanted else None, standing.summary)

    def priority_wish(self, position: Position, cluster: str, ends: tuple[int, int], *, stale: bool) -> Wish:
        """`ends` are the values for the factors 0 and 1, and the second may be the smaller number."""
        standing, (last, first) = self.of(position.user, position.account, cluster), ends
        wanted = last + round(standing.factor * (first - last))
        if position.value is None or not position.value.removeprefix("-").isdecimal():
            keeps = stale  # Whether that would move it back is not known.
        else:
            gain = (wanted - int(position.value)) / (first - last)
            keeps = (stale and gain < 0) or (abs(gain) < self.settings.feedback.min_change and wanted != last)
        return Wish(position.value) if keeps else Wish(str(wanted), standing.summary)

    def job_limit_wish(self, position: Position, *, stale: bool) -> Wish | None:
        """An account's limit holds those below it too, so they need none."""
        if self.settings.budgets.when_exhausted != "hold":
            return None
        if position.user:
            spent = _exhausted(self.user_budgets(position.user, position.account))
        else:
            spent = _exhausted(self._budgets.get((None, position.account), ()))
        if not spent:
            return None
        return Wish(position.value if stale else NO_JOBS, f"{budget_name(spent[0])} is exhausted", replaces_theirs=True)

    def _standing(self, user: str | None, account: str | None, cluster: str | None) -> Standing:
        table, policy = self.settings.feedback, self.settings.budgets.when_exhausted
        share = self._shares.get((user, account, cluster)) or self._shares.get((user, account, None))
        if share is None and cluster not in self._ranked_apart:
            share = self._shares_anywhere.get((user, account))
        budgets = [*self.user_budgets(user, account), *self.account_budgets(account)]
        spent = _exhausted([one for one in budgets if one.cluster in (None, cluster)])
        factor = min(max(share.factor, 0.0), 1.0) if share else NEUTRAL_FACTOR
        reasons: list[Reason] = [_OF_EXHAUSTION[policy]] if spent else []
        summary = f"{user} in {account} has the factor {factor:.3f}"
        if share and share.factor_without_malus > share.factor:
            reasons.append("malus")
            summary += f" ({share.factor_without_malus:.3f} without the malus)"
        reasons.append("fair-share" if share else "new-user")
        if spent and policy == "deprioritise":
            factor, summary = 0.0, f"{budget_name(spent[0])} is exhausted"
        site_factor = table.site_factor_min + round(factor * (table.site_factor_max - table.site_factor_min))
        return Standing(factor, site_factor, bool(spent) and policy == "hold", tuple(reasons), share, spent, summary)


def budget_name(budget: BudgetState) -> str:
    return f"the budget of {holder_name(budget.account, budget.user, budget.cluster)}"


def _exhausted(budgets: Sequence[BudgetState]) -> tuple[BudgetState, ...]:
    return tuple(budget for budget in budgets if budget.state == "exhausted")
