"""Delivers what is in the outbox, and tries again later what did not go."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial

from msgspec import Struct

from joulebook.core.backoff import backoff_s
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.store import mail
from joulebook.store.database import Database, StoreError
from joulebook.store.mail import Waiting
from joulebook.watcher.mail.addresses import Addresses
from joulebook.watcher.mail.failures import DeferredError, NoServiceError, RefusedError
from joulebook.watcher.mail.links import unsubscribe_url
from joulebook.watcher.mail.message import compose
from joulebook.watcher.mail.outbox import read_letter
from joulebook.watcher.mail.transports import Transport, open_transport

log = logging.getLogger(__name__)

FIRST_RETRY_S, LONGEST_RETRY_S = 60, 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 600
_NOTE_AGAIN_S = 1


class Delivered(Struct):
    sent: int = 0
    deferred: int = 0
    given_up: int = 0


class Postman:
    def __init__(self, database: Database, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        self._database, self._settings, self._clock = database, settings, clock
        self._outage: str | None = None
        self._failed_turns, self._paused_until_s = 0, 0.0
        # A mail that went while the disk was full must not go again at every turn until that can be noted.
        self._sent_unnoted: set[str] = set()

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        """Fails for as long as the server is away, but asks it less and less often."""
        if self._outage and self._clock() < self._paused_until_s:
            raise NoServiceError(self._outage)
        with self._database.read() as connection:
            keys = mail.due_keys(connection, self._clock())
        try:
            if keys:
                self.deliver(keys, stopping)
        except NoServiceError as error:
            self._outage, self._failed_turns = str(error), self._failed_turns + 1
            self._paused_until_s = self._clock() + backoff_s(self._failed_turns, _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            raise
        self._outage, self._failed_turns = None, 0

    def deliver(self, keys: Iterable[str], stopping: Callable[[], bool] = bool) -> Delivered:
        """Sends those of these mails that still wait. Raises NoServiceError if none can go."""
        delivered, addresses = Delivered(), Addresses(self._settings)
        with self._database.exclusively("mail"), closing(open_transport(self._settings)) as transport:
            for key in keys:
                if stopping():
                    break
                with self._database.read() as connection:
                    waiting = mail.waiting_mail(connection, key)
                if waiting:
                    self._database.confirm_locks()
                    self._attempt(waiting, addresses, transport, delivered, stopping)
        return delivered

    def _attempt(
        self,
        waiting: Waiting,
        addresses: Addresses,
        transport: Transport,
        delivered: Delivered,
        stopping: Callable[[], bool],
    ) -> None:
        key, recipient = waiting.key, printable(waiting.recipient)
        has_gone = key in self._sent_unnoted
        if waiting.problem == mail.UNDER_WAY and self._database.path is None and not has_gone:
            return self._leave_to_its_sender(waiting, delivered)
        # So nothing is sent while the database cannot note it, or by a watcher that has lost its turn.
        if not has_gone and not self._database.write(partial(mail.mark_under_way, key=key)):
            return None
        try:
            if not has_gone and not self._send(waiting, addresses, transport):
                self._database.write(partial(mail.mark_given_up, key=key, problem=None))
                return None
        except NoServiceError:
            self._database.write(partial(mail.mark_under_way, key=key, is_under_way=False))
            raise
        except RefusedError as error:
            log.warning("the mail to %s was given up: %s", recipient, printable(str(error)))
            self._database.write(partial(mail.mark_given_up, key=key, problem=str(error)))
            delivered.given_up += 1
        except DeferredError as error:
            if not waiting.attempts:
                log.warning("the mail to %s will be tried again: %s", recipient, printable(str(error)))
            due_s = int(self._clock()) + backoff_s(waiting.attempts + 1, FIRST_RETRY_S, LONGEST_RETRY_S)
            self._database.write(partial(mail.mark_deferred, key=key, due_s=due_s, problem=str(error)))
            delivered.deferred += 1
        else:
            self._sent_unnoted.add(key)
            try:
                self._note_sent(key)
            except StoreError:
                # On a thread that holds no lock, since the turn may have passed to another watcher.
                if not has_gone:
                    threading.Thread(target=self._keep_noting, args=(key, stopping), name="mail", daemon=True).start()
                raise
            delivered.sent += 1
        return None

    def _leave_to_its_sender(self, waiting: Waiting, delivered: Delivered) -> None:
        """Another watcher began to send it. If that one lives, it will have noted the outcome by then."""
        wait_s = int(FIRST_RETRY_S + self._settings.mail.timeout_s)
        problem = "it was being sent when its watcher ended or lost the database"
        log.warning("the mail to %s waits %d s: %s", printable(waiting.recipient), wait_s, problem)
        due_s = int(self._clock()) + wait_s
        self._database.write(partial(mail.mark_deferred, key=waiting.key, due_s=due_s, problem=problem))
        delivered.deferred += 1

    def _note_sent(self, key: str) -> None:
        self._database.write(partial(mail.mark_sent, key=key, now_s=int(self._clock())))
        self._sent_unnoted.discard(key)

    def _keep_noting(self, key: str, stopping: Callable[[], bool]) -> None:
        while key in self._sent_unnoted and not stopping():
            with suppress(StoreError):
                return self._note_sent(key)
            time.sleep(_NOTE_AGAIN_S)
        return None

    def _send(self, waiting: Waiting, addresses: Addresses, transport: Transport) -> bool:
        """False if its reader has unsubscribed."""
        retry_days = self._settings.mail.retry_days
        letter, url = read_letter(waiting.content), None
        # The first attempt at a period's mail is made however late, as after a long stop. Other mail is news.
        is_late = self._clock() - waiting.created_s > retry_days * DAY_S
        if is_late and (waiting.attempts or not letter.topic):
            raise RefusedError(f"it could not be sent in {retry_days:g} days")
        if letter.topic:
            with self._database.read() as connection:
                if mail.is_unsubscribed(connection, waiting.recipient, letter.topic):
                    return False
                url = unsubscribe_url(connection, self._settings, waiting.recipient, letter.topic)
        address = addresses.find(waiting.recipient)
        transport.send(address, compose(self._settings, waiting.key, waiting.created_s, address, letter, url))
        return True
