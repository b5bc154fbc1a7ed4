"""Cancels jobs that stayed idle after a warning, and words the mails about idle jobs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from sqlalchemy import Connection

from joulebook.analyzer.alerts import Alert, Idleness, unheeded_warning
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import UNFINISHED_STATES, Job
from joulebook.core.plugins import plugin_names
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import HOUR_S, whole_sum
from joulebook.managers.levers import Levers
from joulebook.managers.lookup import manager_named
from joulebook.managers.protocol import OwnerCommands
from joulebook.reports.templating import letter
from joulebook.store import alerts, journal
from joulebook.store.alerts import attempt_name
from joulebook.store.database import Database
from joulebook.store.journal import Action
from joulebook.watcher.alerts.webhook import announce
from joulebook.watcher.mail import enqueue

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


log = logging.getLogger(__name__)

LEVER = "cancel"
RETRY_S = 900


class Cancelling(Protocol):
    """The part of a manager's levers that is needed here."""

    def state_of(self, job: Job) -> str | None: ...

    def cancel(self, job: Job) -> bool: ...


class _Cancelled(NamedTuple):
    entry_id: int
    job: Job
    reason: str


class Canceller:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        levers: Cancelling | None,
        letters: Letters,
        clock: Callable[[], float],
    ) -> None:
        self._database, self._settings, self._letters, self._clock = database, settings, letters, clock
        self._levers = levers if settings.feedback.mode == "apply" else None

    @property
    def acts(self) -> bool:
        return self._levers is not None

    def turn(self, found: Sequence[Idleness], earlier: Mapping[str, list[Alert]], stopping: Callable[[], bool]) -> None:
        cancelled = self._repair(self._levers) if self._levers else []
        try:
            for idleness in found:
                if stopping():
                    break
                if (action := self._due(idleness, earlier.get(attempt_name(idleness.job), []))) is None:
                    continue
                if self._levers:
                    cancelled += self._cancel(self._levers, idleness.job, action)
                else:
                    self._database.write(partial(self._advise, job=idleness.job, action=action))
        finally:
            if cancelled:
                self._database.write(partial(self._finish, cancelled=cancelled))

    def _due(self, idleness: Idleness, earlier: Sequence[Alert]) -> Action | None:
        table, now_s, target = self._settings.alerts, self._clock(), attempt_name(idleness.job)
        warning = unheeded_warning(idleness, earlier, table, now_s, announced_only=self.acts)
        if warning is None:
            return None
        with self._database.read() as connection:
            own = journal.read_entries(connection, lever=LEVER, target=target)
            recent = journal.read_entries(connection, lever=LEVER, states=("intended", "done"), since_s=now_s - HOUR_S)
        if self.acts:
            waits = any(entry.state == "failed" and now_s - entry.time_s < RETRY_S for entry in own)
            if waits or any(entry.state in ("intended", "done") for entry in own):
                return None
            if len(recent) >= table.cancels_per_hour:
                return None
        elif own:
            return None
        warned = show.moment(warning.delivered_s or 0, self._settings.zone)
        reason = f"{describe(idleness, self._settings)} A warning was mailed on {warned}."
        return Action(
            actor="alerts", lever=LEVER, target=target, old_value="RUNNING", new_value="CANCELLED", reason=reason
        )

    def _advise(self, connection: Connection, job: Job, action: Action) -> None:
        journal.add_entry(connection, action, "advised", self._clock())
        announce(connection, self._settings, "alert.cancel_advised", job, {"text": action.reason}, self._clock())

    def _cancel(self, levers: Cancelling, job: Job, action: Action) -> list[_Cancelled]:
        entry_id = self._database.write(
            partial(journal.add_entry, action=action, state="intended", now_s=self._clock())
        )
        try:
            if levers.cancel(job):
                return [_Cancelled(entry_id, job, action.reason)]
            problem = "that attempt was no longer running"
        except JoulebookError as error:
            # An order that got no answer may yet have been carried out. Then the entry is left for the repair.
            if levers.state_of(job) != "RUNNING":
                return []
            problem = str(error)
        self._fail(entry_id, action.target, problem)
        return []

    def _repair(self, levers: Cancelling) -> list[_Cancelled]:
        """Settles what a crash or a lost answer left open. It cancels nothing: that takes fresh evidence."""
        with self._database.read() as connection:
            entries = journal.read_entries(connection, lever=LEVER, states=("intended",))
            jobs = [alerts.alerted_job(connection, entry.target) for entry in entries]
        cancelled = []
        for entry, job in zip(entries, jobs):
            live = levers.state_of(job) if job else None
            state = live or (job.state if job else None)
            if job and state == "CANCELLED":
                cancelled.append(_Cancelled(entry.id, job, entry.reason))
            elif live in ("RUNNING", "SUSPENDED") or state not in UNFINISHED_STATES:
                self._fail(entry.id, entry.target, f"it was interrupted, and the job's state is {state or 'unknown'}")
        return cancelled

    def _fail(self, entry_id: int, target: str, problem: str) -> None:
        log.warning("job %s was not cancelled: %s", printable(target), printable(problem))
        self._database.write(
            partial(journal.settle_entry, entry_id=entry_id, state="failed", now_s=self._clock(), problem=problem)
        )

    def _finish(self, connection: Connection, cancelled: Sequence[_Cancelled]) -> None:
        now_s = self._clock()
        groups: dict[tuple[str | None, str | None, str], list[_Cancelled]] = {}
        for one in cancelled:
            journal.settle_entry(connection, one.entry_id, "done", now_s)
            announce(connection, self._settings, "alert.cancelled", one.job, {"text": one.reason}, now_s)
            groups.setdefault((one.job.user, one.job.cluster, one.job.array_id or one.job.id), []).append(one)
        for (user, _, _), own in groups.items():
            if user and self._settings.mail.is_set_up:
                letter = self._letters.cancelled([one.job for one in own], [one.reason for one in own])
                enqueue(connection, f"cancelled/{own[0].entry_id}", user, *letter, now_s=now_s)


def cancelling_levers(by_cluster: Mapping[str | None, Levers]) -> Cancelling | None:
    """The key None is for a site without [[clusters]]."""
    return by_cluster.get(None) or (_ByCluster(by_cluster) if by_cluster else None)


class _ByCluster:
    """Takes each job to its own manager. One that is down fails its own jobs, and no others."""

    def __init__(self, levers: Mapping[str | None, Levers]) -> None:
        self._levers = levers

    def state_of(self, job: Job) -> str | None:
        try:
            return self._of(job).state_of(job)
        except JoulebookError as error:
            log.warning("the state of job %s is unknown: %s", printable(job.id), printable(str(error)))
            return None if job.cluster in self._levers else job.state

    def cancel(self, job: Job) -> bool:
        return self._of(job).cancel(job)

    def _of(self, job: Job) -> Levers:
        if job.cluster not in self._levers:
            raise JoulebookError(f"no manager of cluster {job.cluster} can be asked from this machine.")
        self._levers[job.cluster].cluster()  # It fails if another cluster answers.
        return self._levers[job.cluster]
