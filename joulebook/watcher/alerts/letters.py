"""Words the mails about idle jobs."""

from collections.abc import Sequence

from joulebook.analyzer.alerts import Idleness
from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.templating import letter
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job
from joulebook.core.plugins import plugin_names
from joulebook.core.settings import Settings
from joulebook.core.units import HOUR_S
from joulebook.core.unknowns import whole_sum
from joulebook.managers.lookup import manager_named
from joulebook.managers.protocol import OwnerCommands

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


class Letters:
    """Each is a subject, a text and its HTML twin."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def warning(self, found: Sequence[Idleness], grace_s: float | None) -> tuple[str, str, str]:
        """About one job, or tasks of one array that are idle in the same way."""
        first, jobs = found[0], [one.job for one in found]
        verb = "is" if len(found) == 1 else "are"
        problem = "using one core of many" if first.kind == "one-core" else "leaving GPUs idle"
        subject = f"{self._naming(jobs)} {verb} {problem}" + (" and will be cancelled" if grace_s else "")
        return self._letter(
            "warning",
            subject,
            jobs,
            [describe(one, self._settings) for one in found[:MAX_JOBS_SHOWN]],
            kind=first.kind,
            seen=show.moment(min(one.seen_s for one in found), self._settings.zone),
            costs=self._costs(found),
            grace=grace_s and show.duration(grace_s),
            commands=self._commands(found),
        )

    def cancelled(self, jobs: Sequence[Job], reasons: Sequence[str]) -> tuple[str, str, str]:
        subject = f"{self._naming(jobs)} {'was' if len(jobs) == 1 else 'were'} cancelled for leaving hardware idle"
        return self._letter("cancelled", subject, jobs, reasons)

    def _letter(
        self, name: str, subject: str, jobs: Sequence[Job], sentences: Sequence[str], **values: object
    ) -> tuple[str, str, str]:
        values |= {
            "subject": subject,
            "jobs": [(_titled(job), sentence) for job, sentence in zip(jobs[:MAX_JOBS_SHOWN], sentences)],
            "more_jobs": max(len(jobs) - MAX_JOBS_SHOWN, 0),
            "can_reply": self._settings.mail.reply_to is not None,
        }
        return subject, *letter(f"alerts/{name}", values, self._settings)

    def _naming(self, jobs: Sequence[Job]) -> str:
        first = jobs[0]
        which = f"Your job {first.id}" if len(jobs) == 1 else f"{len(jobs):,} tasks of your array {first.array_id}"
        # The commands below would end another job of that id in another cluster.
        return f"{which} on {first.cluster}" if self._settings.clusters and first.cluster else which

    def _costs(self, found: Sequence[Idleness]) -> list[tuple[str, str]]:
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
            costs.append(("Cost so far", show.money(cost, self._settings.cost.currency)))
        if left_hours := whole_sum([_idle_hours_left(one) for one in found]):
            costs.append(("Until the time limit", f"{show.number(left_hours)} {unit} more"))
        return costs

    def _commands(self, found: Sequence[Idleness]) -> list[tuple[str, str]]:
        first, job = found[0], found[0].job
        if job.manager not in plugin_names("managers"):
            return []
        manager = manager_named(job.manager, self._settings)
        # A job inside another is known only to the manager that runs there.
        own = OwnerCommands() if job.parent else manager.abilities.owner_commands
        words = {
            "raw_id": job.raw_id or job.id,
            "node": first.nodes[0],
            "command": "nvidia-smi" if first.kind == "gpu-idle" else f"top -bn1 -u {job.user}",
            "ids": " ".join(one.job.id for one in found[:MAX_JOBS_SHOWN]),
            "array_id": job.array_id,
        }
        templates = {
            "See what it is doing": own.look,
            "If it is stuck or finished, end it": own.cancel,
            "Or end the whole array, busy and waiting tasks too": own.cancel_array if job.array_id else None,
        }
        commands = [(purpose, template.format_map(words)) for purpose, template in templates.items() if template]
        # A run that is under way has not shown all that it needs, so no flags are given for it.
        commands.append(("Once it has ended, see what to ask for next time", f"joulebook report --job {job.id}"))
        return commands


def _idle_hours_left(idleness: Idleness) -> float | None:
    job = idleness.job
    if job.time_limit_s is None or job.start_s is None:
        return None
    limit_s = job.start_s + (job.suspended_s or 0) + job.time_limit_s
    return idleness.idle * max(limit_s - idleness.seen_s, 0) / HOUR_S


def _titled(job: Job) -> str:
    return f"Job {job.id} ({job.name[:_MAX_NAME_CHARACTERS]})" if job.name else f"Job {job.id}"
