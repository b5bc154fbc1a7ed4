"""Reads from the books what a budget's holder drew in any span, and what its running jobs will draw yet."""

from collections.abc import Iterator
from functools import cached_property

from sqlalchemy import Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.footprint import Footprint, clipped
from joulebook.budget.budgets import NOTHING, ByHolder, amounts_of, total
from joulebook.budget.forecast import Remainder, remainder
from joulebook.budget.job_estimate import modelled_watts
from joulebook.budget.periods import Span
from joulebook.core.accounts import Subtree
from joulebook.core.budgets import Amounts
from joulebook.core.results import JobReport
from joulebook.store import budgets as stored
from joulebook.watcher.footprints import StoredFootprints
from joulebook.watcher.site import Site


class Use:
    """For one transaction. Budgets with the same period share its queries."""

    def __init__(self, connection: Connection, site: Site, now_s: float, cluster: str | None = None) -> None:
        """With a cluster, only its jobs count."""
        self._connection, self._site, self._now_s, self._cluster = connection, site.whole, now_s, cluster
        self._stored = StoredFootprints(connection, site)
        self.days = self._stored.days
        self._whole_days: dict[Span, ByHolder[Amounts]] = {}
        self._parts_of_days: dict[Span, ByHolder[Amounts]] = {}

    def drawn(self, accounts: Subtree, user: str | None, span: Span) -> Amounts:
        since_s, until_s = span
        first_s = since_s if self.days.start_s(since_s) == since_s else self.days.end_s(since_s)
        last_s = self.days.start_s(until_s)
        if first_s > last_s:
            return self._part_of_day(accounts, user, span)
        if (first_s, last_s) not in self._whole_days:
            found = stored.use(self._connection, first_s, last_s, ["cluster", "account", "user"], self._cluster)
            self._whole_days[first_s, last_s] = ByHolder(
                (key[0], key[1], key[2], _amounts(one)) for key, one in found.items()
            )
        edges = [self._part_of_day(accounts, user, edge) for edge in ((since_s, first_s), (last_s, until_s))]
        return total([*self._whole_days[first_s, last_s].of(accounts, user), *edges])

    def daily(self, accounts: Subtree, user: str | None, span: Span) -> Iterator[tuple[int, Amounts]]:
        """What was drawn in each day of the span, with the time at which that day or the span ends."""
        whole = stored.use(self._connection, *span, ["day_s"], self._cluster, accounts, user)
        for day_s, start_s, end_s in self.days.split(*span):
            if (start_s, end_s) == (day_s, self.days.end_s(day_s)):
                yield int(end_s), _amounts(whole.get((day_s,), Footprint()))
            else:
                yield int(end_s), self._part_of_day(accounts, user, (int(start_s), int(end_s)))

    def to_come(self, accounts: Subtree, user: str | None, span: Span) -> list[tuple[float, Amounts]]:
        """Each running job's rest within the span, with its end."""
        if span[1] <= self._now_s:
            return []
        return [
            (rest[1], _amounts(self._stored.facilities.of(cluster).footprint([rest])))
            for cluster, whole in self._running.of(accounts, user)
            for rest in clipped([whole], span)
        ]

    def _part_of_day(self, accounts: Subtree, user: str | None, span: Span) -> Amounts:
        if span[0] >= span[1]:
            return NOTHING
        if span not in self._parts_of_days:
            self._parts_of_days[span] = ByHolder(
                (job.cluster, job.account, job.user, _amounts(part))
                for job, part in self._stored.of_jobs(span)
                if self._cluster in (None, job.cluster)
            )
        return total(self._parts_of_days[span].of(accounts, user))

    @cached_property
    def _fleet(self) -> Fleet:
        return Fleet(self._site.settings, self._site.hardware(self._connection), Assumptions())

    @cached_property
    def _running(self) -> ByHolder[tuple[str | None, Remainder]]:
        return ByHolder(
            (report.job.cluster, report.job.account, report.job.user, (report.job.cluster, rest))
            for report in stored.running_jobs(self._connection)
            if self._cluster in (None, report.job.cluster)
            and (rest := remainder(report, self._watts(report), self._now_s))
        )

    def _watts(self, report: JobReport) -> float:
        if report.energy and report.job.elapsed_s:
            return report.energy.total_j / report.job.elapsed_s
        return modelled_watts(report.job, self._fleet)


def _amounts(drawn: Footprint) -> Amounts:
    return amounts_of(drawn.facility_energy_j or 0, drawn.co2e_g, drawn.cost)
