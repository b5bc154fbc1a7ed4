"""A family is a user's jobs with one name and one script. Energy is before PUE, and unknown is None."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from joulebook.core.jobs import Job
from joulebook.core.results import Basis, JobReport, Severity, Suggestion


class FamilyKey(NamedTuple):
    cluster: str | None
    user: str | None
    name: str | None
    script: str | None


def family_key(job: Job) -> FamilyKey:
    return FamilyKey(job.cluster, job.user, job.name, job.script)


NameKey = tuple[str | None, str | None, str | None]
# Equal for all the runs that can be of one family.
name_key: Callable[[Job], NameKey] = attrgetter("cluster", "user", "name")


def in_families(reports: Iterable[JobReport]) -> Iterator[list[JobReport]]:
    """Each family's runs, in the order of their submission."""
    named: defaultdict[NameKey, list[JobReport]] = defaultdict(list)
    for report in reports:
        named[name_key(report.job)].append(report)
    for (_, _, name), runs in named.items():
        if len(runs) == 1:
            yield runs
            continue
        runs.sort(key=in_order_of_submission)
        scripts = {run.job.script for run in runs}
        # A queue shows no scripts, so a running job belongs to the only one that goes by its name.
        if name is not None and len(scripts - {None}) < 2:
            yield runs
            continue
        parted: defaultdict[object, list[JobReport]] = defaultdict(list)
        for run in runs:
            job = run.job
            parted[job.script or name or job.array_id or job.key].append(run)
        yield from parted.values()


def in_order_of_submission(report: JobReport) -> tuple[float, float, int, str]:
    job = report.job
    return job.submit_s or job.start_s or job.end_s or 0, job.start_s or 0, len(job.id), job.id


class Tally(Struct, frozen=True, gc=False, kw_only=True):
    """Some runs of a family, added up. The efficiencies are weighted by what each run held, and for how long."""

    runs: int
    failed_runs: int
    first_s: float | None  # the first start
    last_s: float | None  # the last start or end
    longest_s: float
    peak_memory_bytes: int | None
    cpu_hours: float | None
    gpu_hours: float | None
    energy_j: float | None
    energy_basis: Basis | None
    facility_energy_j: float | None
    wasted_energy_j: float | None
    co2e_g: float | None
    cpu_efficiency: float | None
    memory_efficiency: float | None
    gpu_utilization: float | None
    rules: tuple[str, ...]  # those that found something


class Problem(Struct, frozen=True, gc=False, kw_only=True):
    """One rule's findings across a family."""

    rule: str
    severity: Severity
    message: str  # of the last run that had it
    job_id: str  # that run
    runs: int  # how many had it
    clean_runs: int  # later ones that could have had it and did not
    fixed: bool
    since_s: float | None  # when the first clean run started if it is fixed, else the first run that had it
    at_stake_j: float | None  # over the runs that had it


class Family(Struct, frozen=True, kw_only=True):
    key: FamilyKey
    runs: Sequence[JobReport]  # in the order of their submission
    total: Tally
    history: tuple[Tally, ...]  # a few stretches of consecutive runs, the oldest first
    problems: tuple[Problem, ...]  # those that stand first, then by the energy at stake

    @property
    def latest(self) -> Job:
        return self.runs[-1].job

    @property
    def suggestion(self) -> Suggestion | None:
        """All its runs have the same, but one with no finding has it only if it changes the request."""
        return next((run.suggestion for run in self.runs if run.suggestion), None)
