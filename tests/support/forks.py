"""Runs a command in a fork of a process that has only done the imports, which are most of what a short one costs."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from joulebook.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
# Each fork loads the main module again, which is pytest's.
_FORKS.set_forkserver_preload(["pytest", __name__, "tests.support.every_module"])


def _start_up_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LC_", "LANG"))}


_AS_STARTED = _start_up_variables()


class Fork:
    """A running command, with as much of Popen as the tests use. Its output is appended to these files."""

    def __init__(self, words, stdout, stderr, cwd=None, env=None):
        place = os.path.abspath(cwd or "."), dict(os.environ if env is None else env)
        self._process = _FORKS.Process(target=_become, args=(words, stdout, stderr, *place), daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


def can_run(words, options):
    """`run` and `collect` look at their own process, and Python reads some variables only as it starts."""
    starts_alike = _start_up_variables() == _AS_STARTED and options.keys() <= {"cwd", "text", "timeout"}
    return starts_alike and not {"run", "collect"} & set(words[:1])


def run(words, cwd=None, text=True, timeout=None):
    """As subprocess.run with capture_output."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdout", "stderr")]
        fork = Fork(words, *files, cwd)
        try:
            if (status := fork.wait(timeout)) is None:
                raise subprocess.TimeoutExpired(words, timeout)
        finally:
            fork.kill()
        outputs = [path.read_text() if text else path.read_bytes() for path in files]
    return subprocess.CompletedProcess(words, status, *outputs)


def _become(words, stdout, stderr, cwd, env):
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.exit(main(words))
