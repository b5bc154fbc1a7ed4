"""Looks over the running jobs, and warns the owners of those that leave hardware idle."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection

from joulebook.analyzer.alerts import (
    Alert,
    Idleness,
    can_be_cancelled,
    checked_against,
    find_idleness,
    has_last_warning,
)
from joulebook.books.account_tree import known_subtree
from joulebook.core.plugins import plugin_names
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.managers.lookup import manager_named
from joulebook.managers.protocol import OwnerCommands
from joulebook.reports.alerts import MAX_JOBS_SHOWN, describe, warning_letter
from joulebook.store import alerts
from joulebook.store.alerts import attempt_name
from joulebook.store.database import Database
from joulebook.store.jobs import jobs_by_row
from joulebook.store.sql import in_groups
from joulebook.watcher.alerts.cancelling import Canceller, Cancelling
from joulebook.watcher.alerts.webhook import announce
from joulebook.watcher.mail.outbox import enqueue

# Other writers, such as the collectors' batches, get their turn between transactions.
_MAILS_AT_A_TIME = 50
_KEPT_S = 90 * DAY_S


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
            for some in in_groups(ranked, _MAILS_AT_A_TIME):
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
