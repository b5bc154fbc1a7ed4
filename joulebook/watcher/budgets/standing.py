"""Where the budgets stand."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.budget.budgets import entry_of, limits_of, state_at, times, total, used_share
from joulebook.budget.forecast import runs_out_s
from joulebook.budget.periods import periods_up_to
from joulebook.core.accounts import ROOT_ACCOUNT, AccountTree, Subtree
from joulebook.core.budgets import Amounts, Budget, BudgetList, BudgetState
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.store import budgets as stored
from joulebook.store.accounts import account_tree
from joulebook.store.statements import is_being_worked_out, jobs_without_energy
from joulebook.store.visibility import EVERYTHING, Visibility
from joulebook.watcher.account_tree import known_tree
from joulebook.watcher.budgets.use import Use
from joulebook.watcher.site import Site


def budget_states(connection: Connection, site: Site, now_s: float) -> list[BudgetState]:
    """Those in force. A job draws on every one that `covers` it."""
    return Standing(connection, site, now_s).in_force()


class Standing:
    """For one transaction."""

    def __init__(self, connection: Connection, site: Site, now_s: float) -> None:
        self._connection, self._settings, self._now_s = connection, site.whole.settings, now_s
        self.use_in = cache(partial(Use, connection, site, now_s))  # by cluster; None: in all
        self.use = self.use_in(None)

    @cached_property
    def tree(self) -> AccountTree:
        source, listed = known_tree(self._connection, self._settings)
        if source != "file":
            return AccountTree(listed)
        # The file names no coordinators.
        overseen = [replace(one, parent=None) for one in account_tree(self._connection) if one.coordinators]
        return AccountTree([*listed, *overseen])

    def in_force(self) -> list[BudgetState]:
        now_s = self._now_s
        return self.states(one for one in self.budgets() if one.since_s <= now_s < (one.until_s or now_s + 1))

    def covers(self, budget: Budget, user: str | None, account: str | None, cluster: str | None = None) -> bool:
        is_theirs = budget.cluster in (None, cluster) and budget.user in (None, user)
        return is_theirs and self._subtree(budget).holds(cluster, account)

    def budgets(
        self, visibility: Visibility = EVERYTHING, account: str | None = None, user: str | None = None
    ) -> list[Budget]:
        """Those that may be seen. With an account or a user, those on which their jobs draw."""
        found = stored.all_budgets(self._connection)
        if not visibility.everything:
            own = {one.key for one in self._applying_to(found, visibility.user)} if visibility.user else set()
            found = [one for one in found if one.key in own or one.account in visibility.accounts]
            if user not in (None, visibility.user):  # Their accounts are not the caller's to know.
                return [one for one in found if one.user == user and account in (None, one.account)]
        if account is not None:
            found = [one for one in found if (one.account or user) and self._reaches(one, {account})]
        if user is not None:
            found = self._applying_to(found, user) if account is None else [b for b in found if b.user in (None, user)]
        return found

    def states(self, budgets: Iterable[Budget], at_s: float | None = None) -> list[BudgetState]:
        """Each in its period that holds that time, by default now, or in the nearest."""
        return [self._state(budget, self._now_s if at_s is None else at_s) for budget in budgets]

    def listing(self, budgets: Iterable[Budget], at_s: float | None = None) -> BudgetList:
        states = self.states(budgets, at_s)
        entries = [entry_of(state, self._now_s) for state in states]
        return BudgetList(entries, self._settings.cost.currency, self.notes(states))

    def notes(self, states: Sequence[BudgetState]) -> list[str]:
        """What the figures lack."""
        if not states:
            return []
        span = self.use.days.start_s(min(one.since_s for one in states)), max(one.until_s for one in states)
        notes = []
        if is_being_worked_out(self._connection, span[0], min(span[1], self.use.days.start_s(self._now_s))):
            notes.append("Some of the books are still being worked out, so the use may change.")
        if jobs_without_energy(self._connection, *span):
            notes.append("The energy of some of the site's jobs is unknown, and counts against no budget.")
        if any(one.limit_cost is not None and one.used_cost is None for one in states):
            notes.append("A limit in money does nothing without a price. Set price_per_kwh in [cost], and recompute.")
        unpriced = [own.cluster for own in self._settings.each_cluster() if own.cost.price_per_kwh in (None, ())]
        costed = {one.cluster for one in states if one.limit_cost is not None and one.used_cost is not None}
        if free := [name for name in unpriced if name and not costed.isdisjoint((None, name))]:
            notes.append(f"Jobs on {', '.join(free)} have no price, and count against no limit in money.")
        accounts = {one.account for one in states if one.account and one.account != ROOT_ACCOUNT}
        if not self.tree.associations and accounts - self.known("account", accounts):
            notes.append("No account tree is known, so no account counts those below it. Set tree in [fairshare].")
        return notes

    def accounts_of(self, user: str) -> list[str]:
        """Those that the tree gives the user, else those of their jobs. The latest used comes first."""
        used = stored.accounts_used_by(self._connection, user)
        listed = {one.account for one in self.tree.associations if one.user == user}
        return [*(name for name in used if name in listed), *sorted(listed.difference(used))] if listed else used

    def known(self, column: str, names: set[str]) -> set[str]:
        """Those of these accounts or users that the tree or any job has."""
        in_tree = names & {getattr(one, column) for one in self.tree.associations}
        return in_tree | {name for name in names - in_tree if stored.has_jobs(self._connection, column, name)}

    def _subtree(self, budget: Budget) -> Subtree:
        return self.tree.subtree(budget.account or ROOT_ACCOUNT)

    def _applying_to(self, budgets: list[Budget], user: str) -> list[Budget]:
        accounts = set(self.accounts_of(user))
        return [one for one in budgets if one.user == user or (one.user is None and self._reaches(one, accounts))]

    def _reaches(self, budget: Budget, accounts: set[str]) -> bool:
        below = self._subtree(budget).accounts
        return bool(accounts) if below is None else not below.isdisjoint(accounts)

    def _state(self, budget: Budget, at_s: float) -> BudgetState:
        accounts, now_s = self._subtree(budget), self._now_s
        periods = periods_up_to(budget, at_s, self._settings.zone)
        since_s, until_s = period = periods[-1]
        use = self.use_in(budget.cluster)
        drawn_in = partial(use.drawn, accounts, budget.user)
        limits, carried = limits_of(budget, periods, drawn_in)
        used, running = self._priced(drawn_in(period)), use.to_come(accounts, budget.user, period)
        share = used_share(limits, used)
        state = BudgetState(
            account=budget.account,
            user=budget.user,
            cluster=budget.cluster,
            state=state_at(share, self._settings.budgets.warn_at),
            since_s=since_s,
            until_s=until_s,
            accounts=accounts,
            budget=budget,
            limit_kwh=limits.kwh,
            used_kwh=used.kwh or 0.0,
            limit_co2e_kg=limits.co2e_kg,
            used_co2e_kg=used.co2e_kg,
            limit_cost=limits.cost,
            used_cost=used.cost,
            committed=self._priced(total(amounts for _, amounts in running)),
            carried=carried,
            used_share=share,
        )
        if state.state == "exhausted" or not since_s <= now_s < until_s:
            return state
        return replace(state, runs_out_s=runs_out_s(state.left, self.pace(state), running, now_s, until_s))

    def pace(self, state: BudgetState) -> Amounts:
        """Per second, over the period's last days."""
        recent_s = self.use.days.start_s(self._now_s - self._settings.budgets.pace_days * DAY_S)
        first_s = max(state.since_s, recent_s)
        recent = self.use_in(state.cluster).drawn(state.accounts, state.user, (first_s, state.until_s))
        return times(recent, 1 / max(self._now_s - first_s, HOUR_S))

    def _priced(self, amounts: Amounts) -> Amounts:
        prices = [self._settings.cost.price_per_kwh, *(own.cost.price_per_kwh for own in self._settings.clusters)]
        has_price = amounts.cost or any(price not in (None, ()) for price in prices)
        return amounts if has_price else amounts._replace(cost=None)
