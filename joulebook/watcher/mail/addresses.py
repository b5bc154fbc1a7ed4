"""Finds a user's address, runs the site's programs for that and for sending, and names the ways to fail."""

import logging
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.settings.mail import is_address, split_mailbox
from joulebook.core.text import printable
from joulebook.io.inputs import head, open_input, text_lines
from joulebook.io.tables import is_workbook, workbook_sheets

log = logging.getLogger(__name__)


_MAX_OUTPUT_BYTES = 4096

_SEPARATORS = re.compile(r'[\s\0,;:=|"<>]+')
# Nothing that a careless script could take for an option, a path, a pattern or more shell.
_PLAIN_USER = re.compile(r"\w[\w.+-]{0,255}")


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
