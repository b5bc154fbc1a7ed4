"""A family is a user's jobs with one name and one script."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from joulebook.core.jobs import Job
from joulebook.core.results import JobReport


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
