"""A private OAR 2 for tests: nodes n1 and n2 (4 cores, 8 GiB and 2 GPUs each), users alice and bob."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.waiting import wait_for

SCRIPT = Path(__file__).with_name("oar-lab")
ENDED = ("Terminated", "Error")
API = "http://127.0.0.1/oarapi/oarapi.cgi"  # inside the cluster
_NAMESPACES = ("--net", "--pid", "--mount", "--uts", "--ipc")
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class Lab:
    def __init__(self, folder, first_pid):
        self.dir = folder / "run/lab"  # /run/lab inside the cluster
        self._enter = ["nsenter", f"--target={first_pid}", *_NAMESPACES]

    def command(self, words, user="root"):
        become = [] if user == "root" else ["setpriv", f"--reuid={user}", "--regid=100", "--clear-groups"]
        folder = needs.PROJECT if user == "root" else f"/run/lab/{user}"
        place = ["env", f"--chdir={folder}", f"PWD={folder}", f"PATH={_PATH}"]
        return [*self._enter, *become, *place, *map(str, words)]

    def run(self, words, user="root", check=True, **options):
        """Runs a command in the cluster and returns the finished process. Only root can run the tests' Python."""
        command = self.command(words, user)
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
        assert not check or done.returncode == 0, f"{words} exited {done.returncode}: {done.stdout}{done.stderr}"
        return done

    def joulebook(self, *words, **options):
        return self.run([sys.executable, "-m", "joulebook", *words], **options)

    def submit(self, script, *flags, user="alice"):
        """Submits a line of shell with these oarsub flags and returns the job's id, or the first of an array."""
        return re.search(r"OAR_JOB_ID=(\d+)", self.run(["oarsub", *flags, script], user=user).stdout)[1]

    def states(self, *job_ids):
        listed = json.loads(self.run(["oarstat", "-J", "-s", *(f"--job={job_id}" for job_id in job_ids)]).stdout)
        return [listed.get(job_id) for job_id in job_ids]

    def wait(self, *job_ids, state=ENDED, timeout_s=240):
        wanted = {state} if isinstance(state, str) else set(state)
        wait_for(lambda: self.states(*job_ids), f"jobs {job_ids} to be {state}", timeout_s, until=wanted.issuperset)


@contextmanager
def oar_lab():
    needs.server("OAR")
    # First, since only root may run some of OAR's programs.
    if os.geteuid():
        pytest.skip("OAR's lab needs root")
    for name in ("Almighty", "oarsub", "oarnodechecklist", "mini_httpd", "sshd", "pg_ctlcluster", "ip", "unshare"):
        needs.program(name)
    unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("OAR's lab needs namespaces of its own")
    with tempfile.TemporaryDirectory(prefix="oar-lab-") as folder, tempfile.TemporaryFile("w+") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        # Closing its input ends the first process, and the kernel then ends all the others.
        with subprocess.Popen([*unshare, SCRIPT, folder], env={"PATH": _PATH}, text=True, **pipes) as outer:
            if outer.stdout.readline() != "ready\n":
                errors.seek(0)
                pytest.fail(f"OAR's lab did not start: {errors.read()}")
            first = subprocess.run(["pgrep", "-P", str(outer.pid)], capture_output=True, text=True, check=True)
            yield Lab(Path(folder), int(first.stdout))
