"""Sorts advised jobs into families."""

from collections.abc import Iterable

from joulebook.analyzer.advice.rulebook import load_rulebook
from joulebook.analyzer.families.history import history, tally
from joulebook.analyzer.families.problems import problems
from joulebook.core.families import Family, family_key, in_families
from joulebook.core.jobs import Job
from joulebook.core.results import JobReport
from joulebook.core.settings import Settings


def families(reports: Iterable[JobReport], settings: Settings) -> list[Family]:
    """With the most energy first. A job that never ran is in none."""
    rulebook = load_rulebook(settings)
    found = []
    for runs in in_families(report for report in reports if _ran(report.job)):
        total = tally(runs)
        found.append(
            Family(
                key=family_key(next((run.job for run in runs if run.job.script), runs[0].job)),
                runs=runs,
                total=total,
                history=history(runs) if len(runs) > 1 else (total,),
                problems=problems(runs, rulebook, rulebook.enough.runs),
            )
        )
    return sorted(found, key=lambda family: -(family.total.energy_j or 0))


def _ran(job: Job) -> bool:
    return bool(job.elapsed_s or (job.elapsed_s == 0 and job.start_s is not None and job.node_list))
