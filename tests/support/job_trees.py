"""Made-up /sys and /proc trees with Slurm's jobs in them."""

import os
import shutil

from joulebook.collector.jobs.node_jobs import NodeJobs
from joulebook.core.settings import settings_from

SCOPE = "system.slice/slurmstepd.scope"


class Tree:
    def __init__(self, folder):
        self.sys, self.proc = folder / "sys", folder / "proc"
        self.sys.mkdir(exist_ok=True)
        self.proc.mkdir(exist_ok=True)
        self.flags = ["--sys-root", self.sys, "--proc-root", self.proc]

    def settings(self, node="n1", **more):
        collector = {"node": node, "sys_root": str(self.sys), "proc_root": str(self.proc)}
        return settings_from({"collector": collector | more})

    def jobs(self, node="n1", only_job=None):
        return NodeJobs(self.settings(node), only_job)

    def cgroup(self, path, files):
        write_files(self.sys / "fs/cgroup" / path, files)

    def job(self, name, cpu_ms=0, pids=(), scope=SCOPE):
        """A v2 job with a batch step."""
        for path in (name, f"{name}/step_batch"):
            self.cgroup(f"{scope}/{path}", {"cpu.stat": f"usage_usec {cpu_ms * 1000}\n"})
        self.cgroup(f"{scope}/{name}/step_batch/user/task_0", {"cgroup.procs": "".join(f"{pid}\n" for pid in pids)})

    def process(
        self,
        pid,
        name="app",
        *,
        parent=1,
        uid=61001,
        ticks=0,
        child_ticks=0,
        title=None,
        env=None,
        session=0,
        started=None,
    ):
        at = pid if started is None else started
        stat = f"{pid} ({name}) S {parent} 0 {session} 0 0 0 0 0 0 0 {ticks} 0 {child_ticks} 0 20 0 1 0 {at} 0 10\n"
        files = {
            "stat": stat,
            "comm": f"{name}\n",
            "status": f"Name:\t{name}\nUid:\t{uid}\t0\t0\t0\nRssAnon:\t 4 kB\n",
            "cmdline": f"{title or name}\0\0",
            "environ": "".join(f"{key}={value}\0" for key, value in (env or {"HOME": "/"}).items()),
        }
        write_files(self.proc / str(pid), files)

    def end_process(self, pid):
        shutil.rmtree(self.proc / str(pid))


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / ".new").write_text(str(text))
        os.replace(folder / ".new", folder / name)


def by_id(jobs, gpus=()):
    return {job.id: job for job in jobs.read(gpus)}
