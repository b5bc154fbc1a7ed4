"""Tells the site's webhook of each alert. Calls wait in the database, so a slow receiver holds up nothing else."""

import hmac
import logging
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

import msgspec
from sqlalchemy import Connection

from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.io.backoff import backoff_s
from joulebook.io.http import HttpClient, HttpError
from joulebook.io.secrets import read_secret
from joulebook.store import alerts
from joulebook.store.alerts import WebhookCall
from joulebook.store.database import Database
from joulebook.store.events import add_event

log = logging.getLogger(__name__)

FIRST_RETRY_S, LONGEST_RETRY_S = 10, 3600
_CALLS_AT_A_TIME = 100
_UNDER_WAY_S = 120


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
