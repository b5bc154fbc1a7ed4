"""Words the alerts about idle jobs, and the mails that carry them."""

from collections.abc import Sequence

from joulebook.analyzer.alerts import Idleness
from joulebook.core import quantities as show
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.units import HOUR_S, whole_sum
from joulebook.reports.templating import Letter, letter

MAX_JOBS_SHOWN = 20
_MAX_NAME_CHARACTERS = 80


def describe(idleness: Idleness, settings: Settings) -> str:
    """What is idle, where and since when, as a sentence."""
    where = fold_hosts(list(idleness.nodes))
    if idleness.kind == "one-core":
        what = f"At most one core {'on each of' if len(idleness.nodes) > 1 else 'on'} {where} has been busy"
        what += f", of the job's {show.number(idleness.held)}," if idleness.held else ""
    else:
        which = show.count(idleness.idle, "GPU")
        if idleness.held == idleness.idle:
            which = "Its GPU" if idleness.idle == 1 else f"All its {which}"
        elif idleness.held:
            which = f"{show.number(idleness.idle)} of its {show.count(idleness.held, 'GPU')}"
        what = f"{which} on {where} {'has' if idleness.idle == 1 else 'have'} been at 0%"
    lasted = show.duration(idleness.seen_s - idleness.since_s)
    return f"{what} for {lasted}, since {show.moment(idleness.since_s, settings.zone)}."


def warning_letter(
    found: Sequence[Idleness], grace_s: float | None, commands: Sequence[tuple[str, str]], settings: Settings
) -> Letter:
    """About one job, or tasks of one array that are idle in the same way. Each command comes after its purpose."""
    first, jobs = found[0], [one.job for one in found]
    verb = "is" if len(found) == 1 else "are"
    problem = "using one core of many" if first.kind == "one-core" else "leaving GPUs idle"
    return letter(
        "alerts/warning",
        f"{_naming(jobs, settings)} {verb} {problem}" + (" and will be cancelled" if grace_s else ""),
        settings,
        **_listed(jobs, [describe(one, settings) for one in found[:MAX_JOBS_SHOWN]]),
        kind=first.kind,
        seen=show.moment(min(one.seen_s for one in found), settings.zone),
        costs=_costs(found, settings),
        grace=grace_s and show.duration(grace_s),
        commands=commands,
    )


def cancelled_letter(jobs: Sequence[Job], reasons: Sequence[str], settings: Settings) -> Letter:
    subject = f"{_naming(jobs, settings)} {'was' if len(jobs) == 1 else 'were'} cancelled for leaving hardware idle"
    return letter("alerts/cancelled", subject, settings, **_listed(jobs, reasons))


def _listed(jobs: Sequence[Job], sentences: Sequence[str]) -> dict[str, object]:
    return {
        "jobs": [(_titled(job), sentence) for job, sentence in zip(jobs[:MAX_JOBS_SHOWN], sentences)],
        "more_jobs": max(len(jobs) - MAX_JOBS_SHOWN, 0),
    }


def _naming(jobs: Sequence[Job], settings: Settings) -> str:
    first = jobs[0]
    which = f"Your job {first.id}" if len(jobs) == 1 else f"{len(jobs):,} tasks of your array {first.array_id}"
    # The mail's commands would end another job of that id in another cluster.
    return f"{which} on {first.cluster}" if settings.clusters and first.cluster else which


def _costs(found: Sequence[Idleness], settings: Settings) -> list[tuple[str, str]]:
    unit = "core-hours" if found[0].kind == "one-core" else "GPU-hours"
    idle_hours = sum(one.idle * (one.seen_s - one.since_s) for one in found) / HOUR_S
    costs = [("Held idle", f"{show.number(idle_hours)} {unit}")]
    reports = [one.report for one in found]
    energies = [report.energy for report in reports if report.energy]
    if len(energies) == len(reports):
        drawn = show.energy(sum(energy.total_j for energy in energies))
        drawn += " (modelled)" * any(energy.basis == "modelled" for energy in energies)
        if (wasted_j := whole_sum([energy.wasted_j for energy in energies])) is not None:
            drawn += f", of which {show.energy(wasted_j)} for unused hardware"
        costs.append(("Energy so far", drawn))
    if (co2e_g := whole_sum([report.co2e_g for report in reports])) is not None:
        costs.append(("CO₂e so far", show.mass(co2e_g)))
    if (cost := whole_sum([report.cost for report in reports])) is not None:
        costs.append(("Cost so far", show.money(cost, settings.cost.currency)))
    if left_hours := whole_sum([_idle_hours_left(one) for one in found]):
        costs.append(("Until the time limit", f"{show.number(left_hours)} {unit} more"))
    return costs


def _idle_hours_left(idleness: Idleness) -> float | None:
    job = idleness.job
    if job.time_limit_s is None or job.start_s is None:
        return None
    limit_s = job.start_s + (job.suspended_s or 0) + job.time_limit_s
    return idleness.idle * max(limit_s - idleness.seen_s, 0) / HOUR_S


def _titled(job: Job) -> str:
    return f"Job {job.id} ({job.name[:_MAX_NAME_CHARACTERS]})" if job.name else f"Job {job.id}"
