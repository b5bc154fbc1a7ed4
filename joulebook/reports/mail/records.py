"""A period's report and a digest. Their size does not grow with the number of jobs. Energy is before PUE."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta, tzinfo
from typing import get_args

from msgspec import Struct

from joulebook.analyzer.footprint import Footprint, add, total
from joulebook.analyzer.gains import Gains
from joulebook.core.jobs import Job, JobQuery
from joulebook.core.results import Explanation, JobReport
from joulebook.core.settings.mail import Mail, Weekday
from joulebook.core.text import printable
from joulebook.core.zones import midnight_s
from joulebook.reports.table import Table

# A year inside what a date can hold, in any zone.
EARLIEST_S, LATEST_S = -62_100_000_000, 253_370_000_000
_HISTORY_S = 28 * 86400
_MAX_NAME_CHARACTERS = 40
MAX_SENTENCE_CHARACTERS = 400


class Period(Struct, frozen=True, order=True):
    """Those of the schedule run from midnight to midnight in the site's zone."""

    since_s: int
    until_s: int  # exclusive


def ran_in(reports: Iterable[JobReport], period: Period) -> list[JobReport]:
    query = JobQuery(since_s=period.since_s, until_s=period.until_s)
    return [entry for entry in reports if _ran(entry.job) and query.matches(entry.job)]


def footprint_in(reports: Iterable[JobReport], period: Period) -> Footprint:
    """A job that crosses the period's edge is split there, so that consecutive periods count each joule once."""
    ran = ran_in(reports, period)
    return add([total(ran, (period.since_s, period.until_s))] if ran else [])


def _ran(job: Job) -> bool:
    return bool(job.elapsed_s or (job.start_s is not None and job.node_list))


def period_at(time_s: float, mail: Mail, zone: tzinfo) -> Period:
    """The schedule's period that holds this time. With no schedule, the week."""
    first = datetime.fromtimestamp(time_s, zone).date()
    if mail.schedule == "monthly":
        first = first.replace(day=1)
        after = (first + timedelta(31)).replace(day=1)
    elif mail.schedule == "daily":
        after = first + timedelta(1)
    else:
        first -= timedelta((first.weekday() - get_args(Weekday).index(mail.weekday)) % 7)
        after = first + timedelta(7)
    return Period(int(midnight_s(first, zone)), int(midnight_s(after, zone)))


def last_whole_period(now_s: float, mail: Mail, zone: tzinfo) -> Period:
    return period_at(period_at(now_s, mail, zone).since_s - 1, mail, zone)


def last_due_period(now_s: float, mail: Mail, zone: tzinfo) -> Period:
    """A period is due at the set hour of the day after it."""
    period = last_whole_period(now_s, mail, zone)
    due = datetime.fromtimestamp(period.until_s, zone).replace(hour=mail.hour)
    return period if now_s >= due.timestamp() else period_at(period.since_s - 1, mail, zone)


def period_before(period: Period, zone: tzinfo) -> Period:
    """As long by the calendar, so that a change of the clocks moves no edge."""
    since_s = max(2 * period.since_s - period.until_s, EARLIEST_S)
    if since_s > EARLIEST_S and (days := _whole_days(period, zone)):
        first, after = days
        start = (first - timedelta(1)).replace(day=1) if _is_month(first, after) else first - (after - first)
        since_s = int(midnight_s(start, zone))
    return Period(since_s, period.since_s)


def history_since_s(period: Period, zone: tzinfo) -> int:
    """How far back a report looks: to the period before, and far enough to size a family that runs once a week."""
    return min(period_before(period, zone).since_s, period.until_s - _HISTORY_S)


def period_noun(period: Period, zone: tzinfo) -> str:
    if (days := _whole_days(period, zone)) is None:
        return "period"
    return "month" if _is_month(*days) else {1: "day", 7: "week"}.get((days[1] - days[0]).days, "period")


def period_name(period: Period, zone: tzinfo) -> str:
    """As "2 to 8 Mar 2026" or "March 2026"."""
    first, last = (datetime.fromtimestamp(time_s, zone) for time_s in (period.since_s, period.until_s - 1))
    if period_noun(period, zone) == "month":
        return f"{first:%B %Y}"
    end = f"{last.day} {last:%b %Y}"
    if first.date() == last.date():
        return end
    if first.year != last.year:
        return f"{first.day} {first:%b %Y} to {end}"
    return f"{first.day} to {end}" if first.month == last.month else f"{first.day} {first:%b} to {end}"


def short_date(time_s: float | None, zone: tzinfo) -> str:
    if time_s is None:
        return "?"
    moment = datetime.fromtimestamp(time_s, zone)
    return f"{moment.day} {moment:%b}"


def _whole_days(period: Period, zone: tzinfo) -> tuple[date, date] | None:
    first, after = (datetime.fromtimestamp(time_s, zone).date() for time_s in (period.since_s, period.until_s))
    is_whole = (midnight_s(first, zone), midnight_s(after, zone)) == (period.since_s, period.until_s)
    return (first, after) if is_whole else None


def _is_month(first: date, after: date) -> bool:
    return first.day == after.day == 1 and (after - first).days <= 31


class Fix(Struct, frozen=True, kw_only=True):
    """What to change in one family of jobs. Its figures are over `runs`, which may reach back before the period."""

    user: str | None
    name: str
    runs: int
    first_s: float | None
    title: str
    rule: str | None
    job_id: str  # the last job that had the problem
    cluster: str | None
    evidence: tuple[str, ...]
    remedy: str | None  # where the flags are not the whole answer
    flags: str | None
    grounds: str | None  # what the flags rest on, or why there are none
    saving_j: float | None  # energy that would not have been drawn
    saving_co2e_g: float | None
    at_stake_j: float
    gains: Gains = Gains()


class Fixed(Struct, frozen=True):
    """A problem that a family no longer has."""

    name: str
    title: str
    clean_runs: int


class PeriodProblem(Struct, frozen=True, kw_only=True):
    rule: str
    explanation: Explanation
    jobs: int
    at_stake_j: float | None
    example: str = ""  # the finding of the job with the most at stake


class Analysis(Struct, frozen=True, kw_only=True):
    key: str
    title: str
    metrics: tuple[tuple[str, str], ...]  # each column, and what it means
    problems: tuple[PeriodProblem, ...]  # the easiest to fix first
    latest: Table
    closer_look: tuple[Table, ...]  # at the job with the most at stake
    histories: tuple[Table, ...]


class UserReport(Struct, frozen=True, kw_only=True):
    user: str
    period: Period
    sums: Footprint
    before: Footprint  # over as long a time, just before
    fixes: tuple[Fix, ...]  # the most to gain first
    fixed: tuple[Fixed, ...]
    largest: tuple[tuple[str, Footprint], ...]  # by job name
    analyses: tuple[Analysis, ...]
    news: tuple[str, ...] = ()  # paragraphs
    carbon_source: str | None = None
    green: str | None = None  # what green starts saved, in words


class Digest(Struct, frozen=True, kw_only=True):
    accounts: tuple[str, ...] | None  # those that its reader coordinates; None for the whole site
    period: Period
    sums: Footprint
    before: Footprint
    user_count: int
    users: tuple[tuple[str, Footprint], ...]  # the most waste first
    by_account: tuple[tuple[str, Footprint], ...]
    fixes: tuple[Fix, ...]
    sheets: tuple[Table, ...]
    remarks: tuple[str, ...] = ()


def clipped(text: str, most: int = _MAX_NAME_CHARACTERS) -> str:
    text = printable(text[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "…"


def job_name(job: Job) -> str:
    return clipped(job.name or job.script or "(no name)")


def family_name(job: Job) -> str:
    """With its script, since flags for one script could kill another that goes by the same name."""
    if job.name and job.script and job.script != job.name:
        return f"{clipped(job.name)} ({clipped(job.script)})"
    return job_name(job)
