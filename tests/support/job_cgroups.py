"""Real cgroups, below this process's own and named as Slurm names them, with a /sys root that shows only those."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_for

V1 = ("cpuacct", "memory", "freezer", "cpuset")


def own_cgroups(version):
    """This process's folder in each hierarchy of that version, or None where they cannot be had."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {names: path for _, names, path in lines}
    if version == 1:
        own = {name: Path(f"/sys/fs/cgroup/{name}{paths[name]}") for name in V1 if name in paths}
    else:
        mount = "/sys/fs/cgroup/unified" if os.path.isdir("/sys/fs/cgroup/unified") else "/sys/fs/cgroup"
        own = {"system.slice": Path(mount + paths[""])} if "" in paths else {}
    usable = all(os.access(folder / "cgroup.procs", os.W_OK) for folder in own.values())
    return own if usable and len(own) == (len(V1) if version == 1 else 1) else None


class JobCgroups:
    def __init__(self, sys_root, version):
        self.version = version
        self.roots = {name: own / f"joulebook-test-{os.getpid()}" for name, own in own_cgroups(version).items()}
        self._children = {}
        (sys_root / "fs/cgroup").mkdir(parents=True)
        for name, root in self.roots.items():
            _make(root)
            (sys_root / "fs/cgroup" / name).symlink_to(root)

    def job(self, job_id):
        """The job's path below each root."""
        return f"slurm/uid_0/job_{job_id}" if self.version == 1 else f"slurmstepd.scope/job_{job_id}"

    def start(self, job_id, step, command, **options):
        task = f"{self.job(job_id)}/step_{step}/{'' if self.version == 1 else 'user/'}task_0"
        for root in self.roots.values():
            _make(root / task)

        def join():
            for root in self.roots.values():
                (root / task / "cgroup.procs").write_text("0")

        child = subprocess.Popen(command, preexec_fn=join, **options)
        self._children.setdefault((job_id, step), []).append(child)
        return child

    def end(self, job_id, step=None):
        for key in [key for key in self._children if key[0] == job_id and step in (None, key[1])]:
            for child in self._children.pop(key):
                child.kill()
                child.wait()
        for root in self.roots.values():
            _remove(root / self.job(job_id) / ("" if step is None else f"step_{step}"))

    def close(self):
        for job_id in {job_id for job_id, _ in self._children}:
            self.end(job_id)
        for root in self.roots.values():
            _remove(root)


def _make(folder):
    if not folder.exists():
        _make(folder.parent)
        folder.mkdir()
        if not (folder / "cgroup.controllers").exists():  # A v1 cpuset starts empty, and takes no process so.
            for path in (folder / "cpuset.cpus", folder / "cpuset.mems"):
                if path.exists():
                    path.write_text((folder.parent / path.name).read_text())


def _remove(top):
    def is_gone():
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):  # It is busy until its processes have ended.
                os.rmdir(folder)
        return not top.exists()

    wait_for(is_gone, f"{top} to be empty")
