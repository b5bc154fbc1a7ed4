"""A private Slurm cluster for tests: nodes n1 and n2 (2 cores, 2000 MB, 2 GPUs, a 100 W meter), users alice and bob.

Each test module makes its own fixture:

    @pytest.fixture(scope="module")
    def lab():
        with slurm_lab() as lab:
            yield lab
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from joulebook.io.recording import read_recording
from tests.support import needs
from tests.support.waiting import wait_for

SCRIPT = Path(__file__).with_name("slurm-lab")
PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sacctmgr", "munged", "mariadbd", "mariadb", "ip", "pgrep")
CONTROLLERS = {"freezer", "cpuacct", "cpuset", "memory", "devices"}
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL")


class Lab:
    def __init__(self, folder):
        self.dir = folder  # /run/lab inside the cluster

    def command(self, words, user="root", node=None):
        place = ["-n", node] if node else []
        return [str(SCRIPT), "exec", str(self.dir), "-u", user, *place, "--", *map(str, words)]

    def run(self, words, user="root", node=None, check=True, **options):
        """Runs a command in the cluster and returns the finished process. Only root can run the tests' Python."""
        options.setdefault("text", True)
        options.setdefault("timeout", 120)
        done = subprocess.run(self.command(words, user, node), capture_output=True, check=False, **options)
        assert not check or done.returncode == 0, f"{words} exited {done.returncode}: {done.stderr}"
        return done

    def popen(self, words, user="root", node=None, **options):
        """Starts a command. The process returned is nsenter, which passes no signal on to it."""
        return subprocess.Popen(self.command(words, user, node), **options)

    def submit(self, script, *flags, user="alice"):
        """Submits a line of shell with these sbatch flags and returns the job's id."""
        return self.run(["sbatch", "--parsable", *flags, "--wrap", script], user=user).stdout.strip()

    def states(self, job_id):
        """What accounting has for each of the job's parts."""
        rows = self.run(["sacct", "-anPX", "-j", job_id, "-o", "State"]).stdout.splitlines()
        return [row.split()[0] for row in rows]

    def wait(self, *job_ids, state=ENDED, timeout_s=120):
        """Waits until accounting shows every part of these jobs in the state; by default, until they have ended."""
        wanted = {state} if isinstance(state, str) else set(state)
        for job_id in job_ids:
            what = f"job {job_id} to be {state}"
            wait_for(partial(self.states, job_id), what, timeout_s, until=lambda found: found and wanted >= set(found))

    def wait_launched(self, job_id):
        """Slurm calls a job running before its node has started the script, which is when its output file appears."""
        wait_for(lambda: any(self.dir.glob(f"home/*/slurm-{job_id}.out")), f"job {job_id} to be launched")

    def wait_frozen(self, job_id, node, state="FROZEN"):
        """Slurm freezes a job about 2 s after suspending it. The other state is THAWED."""
        words = ["sh", "-c", f"cat /sys/fs/cgroup/freezer/slurm*/uid_*/job_{job_id}/step_batch/freezer.state"]
        wait_for(lambda: state in self.run(words, node=node).stdout, f"job {job_id} to be {state}")

    def set_watts(self, node, watts):
        fresh = self.dir / node / "watts.new"
        fresh.write_text(f"{int(watts)}\n")
        fresh.replace(self.dir / node / "watts")


@contextmanager
def slurm_lab(extra_conf=""):
    """A running cluster. `extra_conf` holds lines for slurm.conf."""
    needs.server("Slurm")
    if reason := _why_the_kernel_cannot_host_it():
        pytest.skip(f"the Slurm cluster {reason}")
    for name in PROGRAMS:
        needs.program(name)
    folder = Path(tempfile.mkdtemp(prefix="slurm-lab-"))
    try:
        environment = {**os.environ, "SLURM_LAB_CONF": extra_conf}
        started = subprocess.run([SCRIPT, "up", folder], env=environment, capture_output=True, text=True, check=False)
        assert started.returncode == 0, started.stderr
        yield Lab(folder)
    finally:
        subprocess.run([SCRIPT, "down", folder], check=True)
        shutil.rmtree(folder)


@contextmanager
def collecting(lab, node, name, *flags):
    """A collector on that node, which records to that file in the lab's folder."""
    command = [sys.executable, "-m", "joulebook", "collect", "--interval", "0.2", "-o", f"/run/lab/{name}", *flags]
    recording = lab.dir / name
    words = ["sh", "-c", 'echo $$; exec "$@"', "sh", *command]
    with lab.popen(words, node=node, stdout=subprocess.PIPE, text=True) as child:
        pid = child.stdout.readline().strip()
        try:
            wait_for(lambda: recording.exists() and recording.stat().st_size, f"the collector of {node}", 90)
            wait_for_next_sample(recording)
            yield
        finally:
            lab.run(["kill", pid])
        assert child.wait(60) == 0


def wait_for_next_sample(*recordings):
    """Until each holds a sample that was taken after this call."""
    now_ms = time.time() * 1000

    def has_one(path):
        with path.open("rb") as stream:
            return any(block.times_ms[-1] > now_ms for block in read_recording(stream, path.name))

    wait_for(lambda: all(map(has_one, recordings)), f"new samples in {recordings}", 120)


def _why_the_kernel_cannot_host_it():
    if os.geteuid() != 0:
        return "needs root"
    if not Path("/proc/self/cgroup").exists():
        return "needs Linux"
    hierarchies = {line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    if not hierarchies >= CONTROLLERS:
        return "needs separate cgroup v1 hierarchies"
    if "overlay" not in Path("/proc/filesystems").read_text():
        return "needs overlayfs"
    probe = [needs.program("unshare"), "--cgroup", "--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "true"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        return "needs leave to make namespaces"
    return None
