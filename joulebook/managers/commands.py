"""Runs a manager's commands, and reads the wait statuses that managers record."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, BinaryIO, cast

from joulebook.core.errors import JoulebookError
from joulebook.core.text import printable

_added: ContextVar[Mapping[str, str] | None] = ContextVar("added_environment", default=None)


class CommandRefusedError(JoulebookError):
    """The command ran and failed. `said` is its complaint, safe to print."""

    def __init__(self, message: str, said: str) -> None:
        super().__init__(message)
        self.said = said


class CommandTimeoutError(JoulebookError, TimeoutError):
    """The command got no answer. The manager may yet do what it asked."""


@contextmanager
def added_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For this thread's commands alone, since another thread may be asking another cluster."""
    token = _added.set(variables)
    try:
        yield
    finally:
        _added.reset(token)


@contextmanager
def output_of(
    words: list[str],
    timeout_s: float,
    advice: str = "",
    *,
    environment: Mapping[str, str] | None = None,
    refusals: tuple[str, ...] = (),
) -> Iterator[BinaryIO]:
    """What a command printed, kept in a temporary file so that a year of jobs need not fit in memory.

    `environment` is the command's whole environment. A command that exits 0 has failed all the same if it printed
    nothing and complained with one of the words in `refusals`.
    """
    with tempfile.TemporaryFile() as output:
        done = finished(words, timeout_s, advice, environment=environment, output=output)
        _checked(done, advice, () if output.tell() else refusals)
        output.seek(0)
        yield cast(BinaryIO, output)


def remarks_of(words: list[str], timeout_s: float, *, environment: Mapping[str, str] | None = None) -> str:
    """Runs a command for its effect, and returns what it said on its standard error although it succeeded."""
    return _checked(finished(words, timeout_s, environment=environment))


def finished(
    words: list[str],
    timeout_s: float,
    advice: str = "",
    *,
    environment: Mapping[str, str] | None = None,
    output: IO[bytes] | int = subprocess.DEVNULL,
    typed: bytes = b"",
) -> subprocess.CompletedProcess[bytes]:
    """Whatever its exit status. `typed` is its standard input."""
    if added := _added.get():
        environment = {**(os.environ if environment is None else environment), **added}
    try:
        return subprocess.run(
            words, input=typed, stdout=output, stderr=subprocess.PIPE, env=environment, timeout=timeout_s, check=False
        )
    except subprocess.TimeoutExpired:
        raise CommandTimeoutError(f"{words[0]} gave no answer in {timeout_s:g} s. {advice}".strip()) from None
    except OSError as error:
        raise JoulebookError(f"{words[0]} cannot be run: {error.strerror}. {advice}".strip()) from None


def _checked(done: subprocess.CompletedProcess[bytes], advice: str = "", refusals: tuple[str, ...] = ()) -> str:
    """What it said on its standard error, unless it failed."""
    complaints = done.stderr.decode(errors="replace").strip().splitlines()
    if done.returncode or any(word in line for line in complaints for word in refusals):
        said = printable("; ".join(complaints[-3:])[:500]) or f"exit status {done.returncode}"
        raise CommandRefusedError(f"{done.args[0]} failed: {said.rstrip('.')}. {advice}".strip(), said)
    return "\n".join(complaints)


def exit_code_of(wait_status: int) -> int:
    """As a shell gives it: 128 plus the number of a fatal signal."""
    signal = wait_status & 0x7F
    return 128 + signal if signal else wait_status >> 8 & 0xFF
