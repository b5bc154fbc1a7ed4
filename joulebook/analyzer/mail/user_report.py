"""One user's report on one period."""

from collections import defaultdict
from collections.abc import Sequence

from joulebook.analyzer.footprint import Footprint, add
from joulebook.analyzer.mail.analyses import analyses
from joulebook.analyzer.mail.fixes import active_families, fixed_problems, worthwhile_fixes
from joulebook.analyzer.mail.names import job_name
from joulebook.analyzer.mail.periods import Period, footprint_in, period_before
from joulebook.analyzer.mail.records import UserReport
from joulebook.core.results import JobReport, Report
from joulebook.core.settings import Settings

TOP_FIXES = 3
_LARGEST_NAMES = 5


def user_report(user: str, period: Period, report: Report, settings: Settings, news: Sequence[str] = ()) -> UserReport:
    """`report` has the user's advised jobs, back to `history_since_s`."""
    jobs = [entry for entry in report.jobs if entry.job.user == user]
    before = period_before(period, settings.zone)
    active = active_families(jobs, period, settings)
    by_name: dict[str, list[JobReport]] = defaultdict(list)
    for one in active:
        by_name[job_name(one.family.latest)] += one.runs
    named = [(name, footprint_in(runs, period)) for name, runs in by_name.items()]
    named.sort(key=lambda pair: -(pair[1].energy_j or 0))
    return UserReport(
        user=user,
        period=period,
        sums=footprint_in(jobs, period),
        before=footprint_in(jobs, before),
        fixes=tuple(worthwhile_fixes(active, report, settings, TOP_FIXES)),
        # It takes a few clean runs to call a problem fixed, and the first may have been in the period before.
        fixed=tuple(fixed_problems(active, report, before.since_s)[:TOP_FIXES]),
        largest=first_and_rest(named, _LARGEST_NAMES),
        analyses=analyses(active, report, settings.zone),
        news=tuple(news),
        carbon_source=report.carbon_source,
    )


def first_and_rest(named: Sequence[tuple[str, Footprint]], count: int) -> tuple[tuple[str, Footprint], ...]:
    if len(named) <= count + 1:
        return tuple(named)
    return (*named[:count], (f"{len(named) - count:,} others", add(sums for _, sums in named[count:])))
