"""Cancels jobs that stayed idle after a warning."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from sqlalchemy import Connection

from joulebook.analyzer.alerts import Alert, Idleness, unheeded_warning
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import UNFINISHED_STATES, Job
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import HOUR_S
from joulebook.managers.levers import Levers
from joulebook.reports.alerts import cancelled_letter, describe
from joulebook.store import alerts, journal
from joulebook.store.alerts import attempt_name
from joulebook.store.database import Database
from joulebook.store.journal import Action
from joulebook.watcher.alerts.webhook import announce
from joulebook.watcher.mail.outbox import enqueue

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
        self, database: Database, settings: Settings, levers: Cancelling | None, clock: Callable[[], float]
    ) -> None:
        self._database, self._settings, self._clock = database, settings, clock
        self._levers = levers if settings.feedback.mode == "apply" else None
        self.acts = self._levers is not None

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
                letter = cancelled_letter([one.job for one in own], [one.reason for one in own], self._settings)
                enqueue(connection, f"cancelled/{own[0].entry_id}", user, letter, now_s)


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
