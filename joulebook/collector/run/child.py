"""Starts the command as its caller would have, passes signals on to it, and ends as it ended."""

import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from joulebook.collector.machine import read_bytes
from joulebook.core.errors import JoulebookError

_PR_SET_CHILD_SUBREAPER = 36
_STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_FROM_THE_TERMINAL = _STOPS | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
# Slurm and systemd signal the processes of a job one after the other.
_BROADCAST_TAKES_S = 0.05


class CannotExecuteError(JoulebookError):
    exit_status = 126


class CommandNotFoundError(JoulebookError):
    exit_status = 127


class Child:
    """The command's process, held back until `start`.

    Make it before any thread or sensor, so that it inherits nothing of theirs. From then on every signal
    is blocked in this process, and in each thread that it starts.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._name = words[0]
        environment = _original_environment()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        gate, self._gate = os.pipe()
        self._failure, failure = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._gate)
                if os.read(gate, 1):
                    _restore_dispositions()
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    _execute(words, environment)
            except OSError as error:
                os.write(failure, str(error.errno).encode())
            finally:
                os._exit(CommandNotFoundError.exit_status)
        os.close(gate)
        os.close(failure)
        # Where it is inherited as ignored, the kernel would throw the exit status away.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def start(self) -> None:
        # A Ctrl-Z before the exec stops the child, and the shell would wait for us while we wait for it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
        with suppress(BrokenPipeError):  # It was killed at the gate, which its status will tell.
            os.write(self._gate, b"\n")
        os.close(self._gate)
        failure = os.read(self._failure, 16)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        os.close(self._failure)
        if not failure:
            return
        os.waitpid(self.pid, 0)
        if int(failure) == errno.ENOENT:
            missing = "its interpreter was not found" if shutil.which(self._name) else "command not found"
            raise CommandNotFoundError(f"{self._name}: {missing}")
        raise CannotExecuteError(f"{self._name}: {os.strerror(int(failure))}")

    def abandon(self) -> None:
        """Ends the process without running the command."""
        os.close(self._gate)
        os.close(self._failure)
        os.waitpid(self.pid, 0)


def adopt_orphans() -> bool:
    """Makes this process the parent of every descendant that loses its own. False where the system cannot."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return prctl is not None and prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0


def exit_like(wait_status: int) -> NoReturn:
    """Leaves at once, so that neither a stuck sensor nor an unwritable stream can change the status."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    code = os.waitstatus_to_exitcode(wait_status)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core of ours would overwrite the command's.
        with suppress(OSError, ValueError):  # SIGKILL has no disposition.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
        code = 128 - code  # A container's first process is immune to its own signals.
    os._exit(code)


def _original_environment() -> dict[bytes, bytes]:
    """Python adds LC_CTYPE to its environment in the C locale; /proc still has what it was given."""
    try:
        entries = [entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")]
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in entries if name and equals}


def _restore_dispositions() -> None:
    # Python ignores these two from its start, and catches SIGINT unless that was ignored already.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if callable(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _execute(words: Sequence[str], environment: dict[bytes, bytes]) -> NoReturn:
    if not words[0]:
        raise FileNotFoundError(errno.ENOENT, "")
    try:
        os.execvpe(words[0], list(words), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # As execvp(3) does for a script with no #! line.
        os.execve("/bin/sh", ["sh", shutil.which(words[0]) or words[0], *words[1:]], environment)


class Witness:
    """Tells a signal for this process alone from one for its whole group or job, which the command has had too.

    The kernel does not say which it was. So an idle process stands by with every signal blocked, and what is
    pending there went to all. It is `cat`, which ends with its pipe and is not hit by `pkill joulebook`.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._unclaimed: set[int] = set()  # seen by an earlier witness, and still pending here
        self._renew()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def saw(self, number: int) -> bool | None:
        """None where there is no witness."""
        if number in self._unclaimed:
            self._unclaimed.remove(number)
            return True
        until_s = time.monotonic() + _BROADCAST_TAKES_S
        while (pending := _pending(self._process)) is not None:
            if number in pending:
                self._unclaimed |= self._renew() - {number}
                return True
            if time.monotonic() > until_s:
                return False
            time.sleep(0.005)
        return None

    def close(self) -> None:
        _end(self._process)
        self._process = None

    def _renew(self) -> set[int]:
        """Only a new process has nothing pending. Gives the signals that the old one alone has seen."""
        spent, self._process = self._process, None
        with suppress(OSError):
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env={"PATH": os.defpath}
            )
        seen = (_pending(spent) or set()) - (_pending(self._process) or set())
        _end(spent)
        return seen.intersection(signal.sigpending())


def _pending(process: subprocess.Popen[bytes] | None) -> set[int] | None:
    status = read_bytes(f"/proc/{process.pid}/status") if process else None
    found = re.search(rb"^ShdPnd:\s*(\w+)", status or b"", re.MULTILINE)
    if found is None:
        return None
    bits = int(found[1], 16)
    return {index + 1 for index in range(bits.bit_length()) if bits >> index & 1}


def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        process.kill()
        process.communicate()


def next_signal() -> tuple[int, int | None]:
    """Waits for one of the blocked signals, and gives its number and its sender."""
    if sys.platform == "darwin":
        return signal.sigwait(signal.valid_signals()), None
    info = signal.sigwaitinfo(signal.valid_signals())
    return info.si_signo, info.si_pid


def forward(number: int, pid: int, *, went_to_all: bool | None) -> None:
    """Sends the signal to the command, unless it has had it already."""
    if went_to_all is None:
        went_to_all = number in _FROM_THE_TERMINAL and _is_in_the_foreground()
    with suppress(OSError):  # It has just ended, or has become another user.
        if not went_to_all:
            os.kill(pid, number)
        elif os.getpgid(pid) != os.getpgrp():
            os.killpg(os.getpgid(pid), number)  # It has left our group for one of its own, as timeout(1) does.


class JobControl:
    """The shell waits for this process, so this process must stop when the user stops the command."""

    def __init__(self) -> None:
        self._is_asked = False
        self._stopped_by: int | None = None

    def received(self, number: int) -> None:
        if number in _STOPS or number == signal.SIGCONT:
            self._is_asked = number in _STOPS

    def command_changed(self, wait_status: int) -> None:
        self._stopped_by = os.WSTOPSIG(wait_status) if os.WIFSTOPPED(wait_status) else None

    def follow(self) -> None:
        number = self._stopped_by
        # Whoever stopped the command alone, such as a debugger, will continue it alone.
        if number is None or not (self._is_asked or (number in _STOPS and _is_in_the_foreground())):
            return
        self._is_asked, self._stopped_by = False, None
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _is_in_the_foreground() -> bool:
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return False
    finally:
        os.close(terminal)
