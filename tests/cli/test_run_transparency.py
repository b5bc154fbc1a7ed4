"""The command cannot tell that it runs under `run`, and neither can its caller."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_for

RUN = [sys.executable, "-m", "joulebook", "run"]
NOTHING_PENDING = re.compile(r"ShdPnd:\t0{11}[01]0{4}")  # but SIGCHLD, which bash blocks while it waits

# Prints each signal that it gets, and ends with 7 on SIGUSR2.
LISTENER = """
import signal, sys
watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("ready", flush=True)
while (info := signal.sigtimedwait(watched, 60)) and info.si_signo != signal.SIGUSR2:
    print("got", info.si_signo, flush=True)
sys.exit(7)
"""


def test_bytes_pass_through_and_the_report_goes_to_standard_error(joulebook):
    data = bytes(range(256)) * 1000
    done = joulebook("run", "--", "sh", "-c", "cat; echo own >&2; exit 42", input=data)
    assert (done.returncode, done.stdout) == (42, data)
    assert done.stderr.startswith(b"own\n")
    assert b"Energy" in done.stderr


def test_options_after_the_command_are_its_own(joulebook):
    assert joulebook("run", "--", "echo", "--", "-o", "--cpus", "").stdout == "-- -o --cpus \n"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGINT, signal.SIGPIPE])
def test_death_by_a_signal_is_passed_on(joulebook, number, tmp_path):
    code = (
        f"import os, signal\nif {number} != 9: signal.signal({number}, signal.SIG_DFL)\nos.kill(os.getpid(), {number})"
    )
    done = joulebook("run", "--", sys.executable, "-Sc", code, cwd=tmp_path)
    assert done.returncode == -number
    assert "Energy" in done.stderr


@pytest.mark.slow
def test_a_command_that_cannot_start_exits_as_in_a_shell(joulebook, tmp_path):
    script = tmp_path / "script"
    script.write_text("exit 5\n")
    assert joulebook("run", "--", tmp_path / "none").returncode == 127
    assert joulebook("run", "--", script).returncode == 126
    script.chmod(0o755)
    assert joulebook("run", "--", script).returncode == 5


@pytest.mark.slow
def test_descriptors_dispositions_mask_and_environment_are_the_callers(tmp_path):
    def odd_signals():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    environment = {"PATH": os.defpath, "JOULEBOOK_CONFIG": os.environ["JOULEBOOK_CONFIG"], "ODD": "\udcff=\n"}
    with open(tmp_path / "extra", "w") as extra:
        options = {"env": environment, "preexec_fn": odd_signals, "pass_fds": [extra.fileno()], "check": True}
        for probe in (["env"], ["ls", "/proc/self/fd"], ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]):
            bare, wrapped = (
                subprocess.run([*way, *probe], capture_output=True, **options) for way in ([], [*RUN, "--"])
            )
            assert wrapped.stdout == bare.stdout


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-"])
def test_a_report_that_cannot_be_written_leaves_the_status_alone(redirection):
    script = f"\"$@\" -- sh -c 'exit 9' {redirection}"
    assert subprocess.run(["sh", "-c", script, "sh", *RUN], check=False).returncode == 9


def test_a_folder_that_vanishes_during_the_run_is_reported_and_leaves_the_status_alone(joulebook, tmp_path):
    (tmp_path / "out").mkdir()
    done = joulebook("run", "-o", tmp_path / "out/report.json", "--", "rmdir", tmp_path / "out")
    assert done.returncode == 0
    assert "no report could be made" in done.stderr


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (["-o", "none/report.json"], ""),
        (["--cpus", "0"], ""),
        (["--interval", "nan"], ""),
        ([], "[rules.cpu-underus]"),
        ([], "[carbon]\nfile = 'none.csv'"),
        ([], "[sensors.rapl]\nwrong = 1"),
    ],
)
def test_mistakes_are_refused_before_the_command_starts(joulebook, tmp_path, options, settings):
    (tmp_path / "site.toml").write_text(settings)
    done = joulebook("run", "--config", "site.toml", *options, "--", "touch", "started", cwd=tmp_path)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "started").exists()


def wait_until_signals_are_taken(pid):
    """Until this process and those below it are asleep with no signal pending."""

    def all_are_idle():
        with suppress(OSError, psutil.NoSuchProcess):  # `run` replaces its witness after a signal to the group.
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in family]
            return all("State:\tS" in status and NOTHING_PENDING.search(status) for status in statuses)

    wait_for(all_are_idle, "the signals to be taken")


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_whether_sent_to_us_or_to_the_group(send):
    words = [*RUN, "-o", os.devnull, "--", sys.executable, "-Sc", LISTENER]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN, signal.SIGTERM):
            send(process.pid, number)
            assert process.stdout.readline() == f"got {int(number)}\n"
            wait_until_signals_are_taken(process.pid)
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 7)


class Terminal:
    def __init__(self, descriptor, shell_pid):
        self.descriptor, self.shell_pid = descriptor, shell_pid
        self.unread = ""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def until(self, text):
        """What is shown before the text."""
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], 30)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.descriptor, 4096).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before


@contextmanager
def interactive_shell():
    master, slave = pty.openpty()
    shell = subprocess.Popen(
        ["bash", "--norc", "--noediting", "-i"],
        preexec_fn=lambda: os.login_tty(slave),
        env={**os.environ, "PS1": "prompt> ", "HISTFILE": ""},
    )
    os.close(slave)
    try:
        yield Terminal(master, shell.pid)
    finally:
        os.close(master)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(5)
        shell.kill()
        shell.wait()


def test_at_a_terminal_ctrl_c_comes_once_and_ctrl_z_and_fg_work(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import os, signal, threading\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "def listen():\n  while signal.sigwait([signal.SIGINT]): os.write(1, b'interrupted')\n"
        "threading.Thread(target=listen, daemon=True).start()\n"
        "print('ready', flush=True)\nprint('read', input().upper())\nraise SystemExit(7)\n"
    )
    with interactive_shell() as terminal:
        terminal.type(f"{' '.join(RUN)} -- {sys.executable} {program}\n")
        terminal.until("ready\r")
        terminal.type("\x03")
        terminal.until("interrupted")
        wait_until_signals_are_taken(terminal.shell_pid)
        for _ in range(2):
            terminal.type("\x1a")
            assert "interrupted" not in terminal.until("Stopped")
            terminal.until("prompt> ")
            terminal.type("fg\n")
            terminal.until("program.py")
            wait_until_signals_are_taken(terminal.shell_pid)
        terminal.type("word\n")
        terminal.until("read WORD")
        terminal.until("Energy")
        terminal.type("echo status $?\n")
        terminal.until("status 7")
