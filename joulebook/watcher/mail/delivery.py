"""Delivers what is in the outbox to each user's address, and tries again later what did not go."""

import logging
import os
import re
import signal
import smtplib
import socket
import ssl
import subprocess
import threading
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple
from urllib.parse import quote

import msgspec

from joulebook.core.errors import InputError, JoulebookError, SettingsError
from joulebook.core.settings import Settings
from joulebook.core.settings.mail import is_address, split_mailbox
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.io.backoff import backoff_s
from joulebook.io.files import replacing
from joulebook.io.inputs import head, open_input, text_lines
from joulebook.io.secrets import read_secret
from joulebook.io.tables import is_workbook, workbook_sheets
from joulebook.reports.templating import Letter
from joulebook.store import mail
from joulebook.store.database import Database, StoreError
from joulebook.store.mail import Waiting
from joulebook.watcher.mail.edition import DIGESTS, Piece
from joulebook.watcher.mail.outbox import compose, sender, unsubscribe_url

log = logging.getLogger(__name__)


_MAX_OUTPUT_BYTES = 4096

_SEPARATORS = re.compile(r'[\s\0,;:=|"<>]+')
# Nothing that a careless script could take for an option, a path, a pattern or more shell.
_PLAIN_USER = re.compile(r"\w[\w.+-]{0,255}")
_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_AUTHENTICATION_REQUIRED = 530
_AUTHENTICATED = 235
FIRST_RETRY_S, LONGEST_RETRY_S = 60, 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 600
_NOTE_AGAIN_S = 1
Fate = Literal["sent", "deferred", "not sent"]
_MAX_NAME_CHARACTERS = 200


class RefusedError(JoulebookError):
    """This mail will never go."""


class DeferredError(JoulebookError):
    """This mail may go later, and others may go now."""


class NoServiceError(JoulebookError):
    """No mail can go for now."""


class Exit(NamedTuple):
    status: int
    output: str
    complaint: str


def run_program(settings: Settings, setting: str, command: Sequence[str], given: bytes = b"") -> Exit:
    program, *arguments = command
    program = str(settings.path(program).absolute()) if "/" in program else program
    words, timeout_s = [program, *arguments], settings.mail.timeout_s
    # Files and not pipes: a child that it leaves behind holds no one up, and if we die it still reads the whole mail.
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(given)
        stdin.seek(0)
        try:
            process = subprocess.Popen(words, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        except OSError as error:
            raise NoServiceError(f"{program} cannot be run: {error.strerror}. Check {setting} under [mail].") from None
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            raise DeferredError(f"{program} did not finish in {timeout_s:g} s") from None
        output, errors = (
            os.pread(file.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace").strip() for file in (stdout, stderr)
        )
    return Exit(status, output, f"{program} exited with status {status}" + (f": {errors[:300]}" if errors else ""))


class Addresses:
    """Reads the file once, so make one for each round."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._mail = settings.mail

    def find(self, user_or_address: str) -> str:
        """Raises one of the three errors above."""
        found = self._listed.get(user_or_address) or (user_or_address if is_address(user_or_address) else None)
        found = found or self._ask(user_or_address) or (self._mail.domain and f"{user_or_address}@{self._mail.domain}")
        if not found:
            raise RefusedError("no address is known. Set domain, address_file or address_command under [mail].")
        if (mailbox := split_mailbox(found)) is None or mailbox[1] != found:
            raise RefusedError(f"{found[:300]} is not an address. Give the right one in address_file under [mail].")
        return found

    @cached_property
    def _listed(self) -> dict[str, str]:
        try:
            return read_address_file(self._settings.path(self._mail.address_file)) if self._mail.address_file else {}
        except InputError as error:
            raise NoServiceError(f"address_file under [mail]: {error}") from None

    def _ask(self, user: str) -> str | None:
        if not self._mail.address_command or not _PLAIN_USER.fullmatch(user):
            return None
        outcome = run_program(self._settings, "address_command", [*self._mail.address_command, user])
        if outcome.status:
            raise DeferredError(outcome.complaint)
        first = outcome.output.partition("\n")[0].strip()
        return mailbox[1] if (mailbox := split_mailbox(first)) else first


def read_address_file(path: Path) -> dict[str, str]:
    """A user and an address on each line, as in a CSV file, a workbook or /etc/aliases. A user's first line counts."""
    listed: dict[str, str] = {}
    unread: list[int] = []
    for number, line in _lines(path):
        words = [word for word in _SEPARATORS.split(line.partition("#")[0]) if word]
        if address := next((word for word in words[1:] if "@" in word), None):
            listed.setdefault(words[0], address)
        elif len(words) == 2 and "@" in words[0]:
            listed.setdefault(words[1], words[0])
        elif words:
            unread.append(number)
    if unread and not listed:
        raise InputError(f"{path} holds no address. Write a line for each user, like: alice a.smith@example.org")
    # The first is taken for a header, if it stands at the top.
    if unread := [number for number in unread if number > 1]:
        _warn_once(f"{path}, line {unread[0]}: passed over, as it is not a user and an address ({len(unread)} in all)")
    return listed


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_input(str(path)) as stream:
        if is_workbook(head(stream)):
            for rows in workbook_sheets(stream, str(path)):
                yield from ((number, " ".join(cells)) for number, cells in rows)
        else:
            yield from text_lines(stream, str(path))


@cache
def _warn_once(warning: str) -> None:
    log.warning("%s", printable(warning))


class Sendmail:
    def __init__(self, settings: Settings, program: str) -> None:
        self._settings = settings
        self._words = [program, "-i", "-f", sender(settings).addr_spec, "--"]

    def send(self, address: str, message: bytes) -> None:
        outcome = run_program(self._settings, "sendmail", [*self._words, address], message.replace(b"\r\n", b"\n"))
        if outcome.status in (os.EX_DATAERR, os.EX_NOUSER, os.EX_NOHOST):
            raise RefusedError(outcome.complaint)
        if outcome.status:
            raise DeferredError(outcome.complaint)

    def close(self) -> None:
        pass


class Smtp:
    """Connects for the first mail, and again after any that fails."""

    def __init__(self, settings: Settings, host: str) -> None:
        self._settings, self._mail, self._host = settings, settings.mail, host
        self._port = self._mail.smtp_port or _PORTS[self._mail.smtp_security]
        self._name = f"the mail server {host}:{self._port}"
        self._client: smtplib.SMTP | None = None

    def send(self, address: str, message: bytes) -> None:
        was_open = self._client is not None
        client = self._client or self._connect()
        try:
            client.sendmail(sender(self._settings).addr_spec, [address], message)
        except OSError as error:
            self.close()
            if was_open and isinstance(error, smtplib.SMTPSenderRefused):
                # Servers limit the mails of one connection.
                return self.send(address, message)
            raise self._failure(error, address) from None
        return None

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._client.quit()
            self._client.close()
            self._client = None

    def _failure(self, error: OSError, address: str) -> Exception:
        if isinstance(error, smtplib.SMTPRecipientsRefused):
            error = smtplib.SMTPResponseException(*error.recipients[address])
        said = f"{self._name}: {_reason(error)}"
        code = getattr(error, "smtp_code", 0)
        if code == _AUTHENTICATION_REQUIRED or isinstance(error, smtplib.SMTPSenderRefused):
            return NoServiceError(f"{said}. Check sender, smtp_username and smtp_security under [mail].")
        # X.7.Y is a matter of policy, such as "relay access denied", which the site can put right (RFC 3463).
        is_policy = getattr(error, "smtp_error", b"")[:4] == b"5.7."
        return RefusedError(said) if code >= 500 and not is_policy else DeferredError(said)

    def _connect(self) -> smtplib.SMTP:
        security, timeout_s, own_name = self._mail.smtp_security, self._mail.timeout_s, socket.gethostname()
        try:
            if security == "tls":
                self._client = smtplib.SMTP_SSL(
                    self._host, self._port, own_name, timeout=timeout_s, context=self._tls()
                )
            else:
                self._client = smtplib.SMTP(self._host, self._port, own_name, timeout_s)
            if security == "starttls":
                self._client.starttls(context=self._tls())
            self._client.ehlo_or_helo_if_needed()
            self._log_in(self._client)
        except (OSError, UnicodeError, SettingsError) as error:
            self.close()
            raise NoServiceError(f"{self._name}: {_reason(error).rstrip('.')}. {_advice(error)}") from None
        return self._client

    def _log_in(self, client: smtplib.SMTP) -> None:
        if self._mail.smtp_username is None or self._mail.smtp_password_file is None:
            return
        username, password = self._mail.smtp_username, read_secret(self._settings.path(self._mail.smtp_password_file))
        if (username + password).isascii():
            client.login(username, password)
            return
        # smtplib sends only ASCII, where RFC 4616 has UTF-8.
        code, reply = client.docmd("AUTH PLAIN", b64encode(f"\0{username}\0{password}".encode()).decode())
        if code != _AUTHENTICATED:
            raise smtplib.SMTPAuthenticationError(code, reply)

    def _tls(self) -> ssl.SSLContext:
        path = self._mail.smtp_ca_file and self._settings.path(self._mail.smtp_ca_file)
        try:
            return ssl.create_default_context(cafile=path or None)
        except OSError:
            raise SettingsError(f"smtp_ca_file, {path}, is not a readable file of PEM certificates") from None


Transport = Sendmail | Smtp  # `send` raises only RefusedError, DeferredError and NoServiceError.


def _open_transport(settings: Settings) -> Transport:
    if settings.mail.sendmail:
        return Sendmail(settings, settings.mail.sendmail)
    if settings.mail.smtp_host:
        return Smtp(settings, settings.mail.smtp_host)
    raise SettingsError("there is no way to send mail. Set smtp_host or sendmail under [mail].")


def _reason(error: Exception) -> str:
    if isinstance(error, smtplib.SMTPResponseException):
        reply = error.smtp_error
        return f"{error.smtp_code} {reply.decode(errors='replace') if isinstance(reply, bytes) else reply}"[:300]
    return getattr(error, "verify_message", None) or getattr(error, "strerror", None) or str(error)


def _advice(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "Name its authority's certificate with smtp_ca_file under [mail]."
    if isinstance(error, smtplib.SMTPAuthenticationError):
        return "Check smtp_username and smtp_password_file under [mail]."
    if isinstance(error, smtplib.SMTPNotSupportedError) and "STARTTLS" in str(error):
        return 'For a relay that needs no encryption, set smtp_security = "none" under [mail].'
    return "Check the smtp_ settings under [mail]."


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
        keys = self._database.fetch(mail.due_keys, self._clock())
        try:
            if keys:
                self.deliver(keys, stopping)
        except NoServiceError as error:
            self._outage, self._failed_turns = str(error), self._failed_turns + 1
            self._paused_until_s = self._clock() + backoff_s(self._failed_turns, _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            raise
        self._outage, self._failed_turns = None, 0

    def deliver(self, keys: Iterable[str], stopping: Callable[[], bool] = bool) -> Counter[Fate]:
        """Sends those of these mails that still wait. Raises NoServiceError if none can go."""
        fates, addresses = Counter[Fate](), Addresses(self._settings)
        with self._database.exclusively("mail"), closing(_open_transport(self._settings)) as transport:
            for key in keys:
                if stopping():
                    break
                waiting = self._database.fetch(mail.waiting_mail, key)
                if waiting:
                    self._database.confirm_locks()
                    fates[self._attempt(waiting, addresses, transport, stopping)] += 1
        return fates

    def _attempt(
        self, waiting: Waiting, addresses: Addresses, transport: Transport, stopping: Callable[[], bool]
    ) -> Fate:
        key, recipient = waiting.key, printable(waiting.recipient)
        has_gone = key in self._sent_unnoted
        if waiting.problem == mail.UNDER_WAY and self._database.path is None and not has_gone:
            # Another watcher began to send it. If that one lives, it will have noted the outcome by then.
            wait_s = int(FIRST_RETRY_S + self._settings.mail.timeout_s)
            problem = "it was being sent when its watcher ended or lost the database"
            log.warning("the mail to %s waits %d s: %s", recipient, wait_s, problem)
            return self._defer(key, wait_s, problem)
        # So nothing is sent while the database cannot note it, or by a watcher that has lost its turn.
        if not has_gone and not self._database.write(partial(mail.mark_under_way, key=key)):
            return "not sent"
        try:
            if not has_gone and not self._send(waiting, addresses, transport):
                self._database.write(partial(mail.mark_given_up, key=key, problem=None))
                return "not sent"
        except NoServiceError:
            self._database.write(partial(mail.mark_under_way, key=key, is_under_way=False))
            raise
        except RefusedError as error:
            log.warning("the mail to %s was given up: %s", recipient, printable(str(error)))
            self._database.write(partial(mail.mark_given_up, key=key, problem=str(error)))
            return "not sent"
        except DeferredError as error:
            if not waiting.attempts:
                log.warning("the mail to %s will be tried again: %s", recipient, printable(str(error)))
            return self._defer(key, backoff_s(waiting.attempts + 1, FIRST_RETRY_S, LONGEST_RETRY_S), str(error))
        self._sent_unnoted.add(key)
        try:
            self._note_sent(key)
        except StoreError:
            # On a thread that holds no lock, since the turn may have passed to another watcher.
            if not has_gone:
                threading.Thread(target=self._keep_noting, args=(key, stopping), name="mail", daemon=True).start()
            raise
        return "sent"

    def _defer(self, key: str, wait_s: int, problem: str) -> Fate:
        self._database.write(partial(mail.mark_deferred, key=key, due_s=int(self._clock()) + wait_s, problem=problem))
        return "deferred"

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
        letter, url = msgspec.msgpack.decode(waiting.content, type=Letter), None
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


def _file_name(recipient: str) -> str:
    """Two recipients never share one, and none is hidden, an option or outside the folder."""
    name = quote(recipient, safe="@+")
    if name.startswith((".", "-")):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name) > _MAX_NAME_CHARACTERS:
        name = f"{name[:_MAX_NAME_CHARACTERS]}={sha256(name.encode()).hexdigest()[:16]}"
    return f"{name}.eml"


def write_piece(folder: Path, piece: Piece, settings: Settings, addresses: Addresses, now_s: float) -> None:
    """Only its owner can read the file."""
    try:
        address = addresses.find(piece.recipient)
    except (RefusedError, DeferredError) as error:
        # With no source of addresses this is a preview, in which nobody has one.
        if settings.mail.domain or settings.mail.address_file or settings.mail.address_command:
            log.warning("the mail to %s has no address: %s", printable(piece.recipient), printable(str(error)))
        address = None
    path = (folder if piece.report else folder / DIGESTS) / _file_name(piece.recipient)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=0o600, sync=False) as stream:
        stream.write(compose(settings, piece.key, now_s, address, piece.letter, piece.links.unsubscribe))
