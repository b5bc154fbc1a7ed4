"""A period's report and a digest. Their size does not grow with the number of jobs. Energy is before PUE."""

from msgspec import Struct

from joulebook.analyzer.footprint import Footprint
from joulebook.analyzer.gains import Gains
from joulebook.core.jobs import Job
from joulebook.core.results import Explanation
from joulebook.core.text import printable
from joulebook.reports.mail.periods import Period
from joulebook.reports.table import Table

_MAX_NAME_CHARACTERS = 40
MAX_SENTENCE_CHARACTERS = 400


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
