"""Warns of running jobs that leave hardware idle, tells the site's webhook, and cancels those that stay idle."""

import hmac
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

import msgspec
from sqlalchemy import Connection

from joulebook.analyzer.alerts import (
    Alert,
    Idleness,
    can_be_cancelled,
    checked_against,
    find_idleness,
    has_last_warning,
    unheeded_warning,
)
from joulebook.books.site import known_subtree
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import chunks
from joulebook.core.jobs import UNFINISHED_STATES, Job
from joulebook.core.plugins import plugin_names
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.io.backoff import backoff_s
from joulebook.io.http import HttpClient, HttpError
from joulebook.io.secrets import read_secret
from joulebook.managers.levers import Levers
from joulebook.managers.lookup import manager_named
from joulebook.managers.protocol import OwnerCommands
from joulebook.reports.alerts import MAX_JOBS_SHOWN, cancelled_letter, describe, warning_letter
from joulebook.store import alerts, journal
from joulebook.store.alerts import WebhookCall, attempt_name
from joulebook.store.database import Database
from joulebook.store.events import add_event
from joulebook.store.jobs import jobs_by_row
from joulebook.store.journal import Action
from joulebook.watcher.mail.outbox import enqueue

log = logging.getLogger(__name__)

FIRST_RETRY_S, LONGEST_RETRY_S = 10, 3600
_CALLS_AT_A_TIME = 100
_UNDER_WAY_S = 120
LEVER = "cancel"
RETRY_S = 900
# Other writers, such as the collectors' batches, get their turn between transactions.
_MAILS_AT_A_TIME = 50
_KEPT_S = 90 * DAY_S


def announce(
    connection: Connection, settings: Settings, kind: str, job: Job, details: Mapping[str, object], now_s: float
) -> None:
    """Adds an event, and a call of the webhook, to the caller's transaction."""
    data = {"job": job.id, "attempt": job.attempt, "cluster": job.cluster, "partition": job.partition, **details}
    add_event(connection, kind, job.user, job.account, data)
    if settings.alerts.webhook_url:
        call = {"id": str(uuid.uuid4()), "kind": kind, "time_s": int(now_s), "user": job.user, "account": job.account}
        alerts.add_webhook_call(connection, msgspec.json.encode(call | data), now_s)


class Webhook:
    """Calls wait in the database, so a slow receiver holds up nothing else."""

    def __init__(self, database: Database, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        """Raises SettingsError for a wrong URL or an unreadable secret."""
        self._database, self._clock = database, clock
        table = settings.alerts
        ca_file = table.webhook_ca_file and str(settings.path(table.webhook_ca_file))
        self._client = HttpClient(table.webhook_url or "", ca_file=ca_file)
        self._secret_path = settings.path(table.webhook_secret_file or "")
        read_secret(self._secret_path)

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        """Stops at the first call that fails, which goes behind the others."""
        with self._database.exclusively("webhook"), closing(self._client):
            for call in self._due():
                if stopping():
                    return
                # So no call is made while the database cannot note it, or while another watcher is making it.
                self._database.write(partial(alerts.defer_webhook_call, call=call, due_s=self._clock() + _UNDER_WAY_S))
                try:
                    self._post(call)
                except JoulebookError as error:
                    wait_s = backoff_s(call.attempts + 1, FIRST_RETRY_S, LONGEST_RETRY_S)
                    self._database.write(partial(alerts.defer_webhook_call, call=call, due_s=self._clock() + wait_s))
                    raise JoulebookError(f"webhook_url under [alerts]: {error}. It will be tried again.") from None
                self._database.write(partial(alerts.drop_webhook_call, call=call))

    def _due(self) -> list[WebhookCall]:
        due = self._database.fetch(alerts.due_webhook_calls, self._clock(), _CALLS_AT_A_TIME)
        oldest_s = int(self._clock() - DAY_S)
        if any(call.created_s < oldest_s for call in due):
            dropped = self._database.write(partial(alerts.drop_webhook_calls_before, created_s=oldest_s))
            log.warning("calls of the alerts' webhook that were given up after a day: %d", dropped)
        return [call for call in due if call.created_s >= oldest_s]

    def _post(self, call: WebhookCall) -> None:
        # The time is signed too, so that a receiver can refuse a call that is played back later.
        sent_s = str(int(self._clock()))
        signature = hmac.digest(read_secret(self._secret_path).encode(), f"{sent_s}.".encode() + call.body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "X-Joulebook-Timestamp": sent_s,
            "X-Joulebook-Signature": f"sha256={signature.hex()}",
        }
        status = self._client.request("POST", body=call.body, headers=headers).status
        if status // 100 != 2:
            raise HttpError(f"{self._client.server} answered with status {status}")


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


class _Untold(NamedTuple):
    row_id: int
    idleness: Idleness
    alert: Alert | None  # one that has been raised, and waits for its mail
    grace_s: float | None  # given where the mail is to announce the cancelling


class Alerter:
    def __init__(
        self, database: Database, settings: Settings, levers: Cancelling | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._database, self._settings, self._clock = database, settings, clock
        self._canceller = Canceller(database, settings, levers, clock)
        self._expire_at_s = 0.0

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        with self._database.exclusively("alerts"):
            with self._database.read() as connection:
                found = self._find(connection)
                earlier = alerts.read_alerts(connection, (attempt_name(one.job) for one in found.values()))
            mails: dict[tuple[object, ...], list[_Untold]] = {}
            for row_id, idleness in found.items():
                job = idleness.job
                if untold := self._untold(row_id, idleness, earlier.get(attempt_name(job), [])):
                    group = (job.user, job.cluster, job.array_id or job.id, idleness.kind, untold.grace_s)
                    mails.setdefault(group, []).append(untold)
            # Where a user's limit leaves room for only some, they are those which hold the most.
            ranked = sorted(mails.values(), key=_urgency, reverse=True)
            for some in chunks(ranked, _MAILS_AT_A_TIME):
                if not stopping():
                    self._database.write(partial(self._raise, mails=some))
            self._canceller.turn(list(found.values()), earlier, stopping)
            if (now_s := self._clock()) >= self._expire_at_s:
                self._database.write(partial(alerts.expire_alerts, raised_before_s=now_s - _KEPT_S))
                self._expire_at_s = now_s + DAY_S

    def _find(self, connection: Connection) -> dict[int, Idleness]:
        table, now_s = self._settings.alerts, self._clock()
        exempt = known_subtree(connection, self._settings, table.exempt_accounts) if table.exempt_accounts else None
        found = {
            stored.row_id: idleness
            for stored in alerts.running_reports(connection, now_s - 60 * table.shortest_minutes)
            if not (exempt and exempt.holds(stored.report.job.cluster, stored.report.job.account))
            and (idleness := find_idleness(stored.report, table, now_s))
        }
        return {row_id: checked_against(found[row_id], job) for row_id, job in jobs_by_row(connection, sorted(found))}

    def _untold(self, row_id: int, idleness: Idleness, earlier: Sequence[Alert]) -> _Untold | None:
        table, job = self._settings.alerts, idleness.job
        if not self._settings.mail.is_set_up or job.user is None:
            return None if earlier else _Untold(row_id, idleness, None, None)
        waiting = next((alert for alert in earlier if alert.mail_key is None and alert.kind == idleness.kind), None)
        if self._canceller.acts and can_be_cancelled(idleness, table) and not has_last_warning(idleness, earlier):
            return _Untold(row_id, idleness, waiting, table.in_partition(job.partition).grace_minutes * 60)
        return None if any(alert.mail_key for alert in earlier) else _Untold(row_id, idleness, waiting, None)

    def _raise(self, connection: Connection, mails: Sequence[Sequence[_Untold]]) -> None:
        now_s = self._clock()
        for own in mails:
            alert_ids = [(one.alert or self._add_alert(connection, one, now_s)).id for one in own]
            job, grace_s = own[0].idleness.job, own[0].grace_s
            if not self._settings.mail.is_set_up or job.user is None:
                continue
            if grace_s is None and (key := alerts.array_mail(connection, job)):
                alerts.mark_mailed(connection, alert_ids, key, None, None)
            elif alerts.count_mails(connection, job.user, now_s - DAY_S) < self._settings.alerts.mails_per_user_per_day:
                key, found = f"alert/{alert_ids[0]}", [one.idleness for one in own]
                letter = warning_letter(found, grace_s, _commands(found, self._settings), self._settings)
                enqueue(connection, key, job.user, letter, now_s)
                alerts.mark_mailed(connection, alert_ids, key, int(now_s), grace_s)

    def _add_alert(self, connection: Connection, untold: _Untold, now_s: float) -> Alert:
        idleness = untold.idleness
        details = {
            "problem": idleness.kind,
            "idle": idleness.idle,
            "held": idleness.held,
            "nodes": list(idleness.nodes),
            "since_s": int(idleness.since_s),
            "seen_s": int(idleness.seen_s),
            "text": f"Job {idleness.job.id}: {describe(idleness, self._settings)}",
        }
        announce(connection, self._settings, "alert.raised", idleness.job, details, now_s)
        return alerts.add_alert(connection, untold.row_id, idleness, now_s)


def _urgency(own: Sequence[_Untold]) -> tuple[bool, float]:
    return own[0].idleness.kind == "gpu-idle", sum(one.idleness.idle for one in own)


def _commands(found: Sequence[Idleness], settings: Settings) -> list[tuple[str, str]]:
    first, job = found[0], found[0].job
    if job.manager not in plugin_names("managers"):
        return []
    manager = manager_named(job.manager, settings)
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
