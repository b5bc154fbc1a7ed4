"""The jobs on this node: from cgroups where those count CPU time, else from the processes."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from joulebook.collector.jobs.cgroup_jobs import CgroupJobs, find_tops
from joulebook.collector.jobs.cgroups import cgroup_root, subfolders
from joulebook.collector.jobs.conventions import Convention, Founded, conventions
from joulebook.collector.jobs.hyperqueue import uptime_ms
from joulebook.collector.jobs.memory import Allowance, GroupMemory, added_memory
from joulebook.collector.jobs.process_stat import (
    Counts,
    ProcessStat,
    read_memory,
    read_stat,
    read_uid,
    usage_of,
)
from joulebook.collector.jobs.processes import JobProcesses, StepProcesses
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, StepReading, Usage
from joulebook.core.settings import Settings


class ProcessJobs:
    def __init__(self, conventions: Sequence[Convention], proc_root: Path, only_job: str | None) -> None:
        self._conventions = conventions
        self._proc_root = str(proc_root)
        self._only_job = only_job
        self._jobs: dict[str, _Job] = {}
        self._since_ms = uptime_ms(self._proc_root)
        self._allowance = Allowance()

    def read(self, gpus: Sequence[GpuDevice]) -> list[JobReading]:
        processes = self._processes()
        children = defaultdict(list)
        for process in processes.values():
            children[process.parent].append(process)
        daemons: dict[str, dict[str, list[ProcessStat]]] = defaultdict(lambda: defaultdict(list))
        for pid, founded in self._founders(processes).items():
            if self._only_job in (None, founded.job):
                daemons[founded.job][founded.step].append(processes[pid])
        self._jobs = {
            job_id: self._jobs.get(job_id) or _Job(job_id, self._proc_root, self._since_ms, self._allowance)
            for job_id in daemons
        }
        return [job.read(daemons[job_id], processes, children, gpus) for job_id, job in self._jobs.items()]

    def _processes(self) -> dict[int, ProcessStat]:
        try:
            pids = [int(name) for name in os.listdir(self._proc_root) if name.isdecimal()]
        except OSError:
            return {}
        return {pid: process for pid in pids if (process := read_stat(self._proc_root, pid))}

    def _founders(self, processes: dict[int, ProcessStat]) -> dict[int, Founded]:
        """By process id."""
        founders = {
            process.pid: founded
            for manager in self._conventions
            for process in processes.values()
            if manager.founder and process.name.startswith(manager.founder)
            if (founded := manager.founded(process.pid, process.parent))
        }
        # Nothing inside a job founds another: not an inner manager, nor a task that still bears its daemon's title.
        outermost = [pid for pid in founders if founders.keys().isdisjoint(_ancestors(processes[pid], processes))]
        # Nodes that are containers can share /proc. If a slurmd has this host name, the other names are not ours.
        own = self._host_namespace("self")
        servers = (one.pid for one in processes.values() if one.name == "slurmd")
        if outermost and own and any(self._host_namespace(pid) == own and self._is_roots(pid) for pid in servers):
            outermost = [pid for pid in outermost if self._host_namespace(pid) in (own, None)]
        return {pid: founders[pid] for pid in outermost}

    def _is_roots(self, pid: int) -> bool:
        return read_uid(self._proc_root, pid) == 0

    def _host_namespace(self, pid: int | str) -> str | None:
        try:
            return os.readlink(f"{self._proc_root}/{pid}/ns/uts")
        except OSError:
            return None


class _Step:
    def __init__(self, processes: StepProcesses, memory: GroupMemory) -> None:
        self.memory = memory
        self.processes = processes
        self.members: dict[int, ProcessStat] = {}
        self.counts = Counts()
        self.peak_bytes = 0
        self._departed = Counts()

    def follow(
        self, daemons: list[ProcessStat], processes: dict[int, ProcessStat], children: dict[int, list[ProcessStat]]
    ) -> None:
        pending = list(daemons)
        for old in self.members.values():
            now = processes.get(old.pid)
            if now is not None and now.started_ms == old.started_ms:
                pending.append(now)  # It stays the step's even if it has been orphaned.
            elif old.parent not in self.members:  # No member has taken over its counts.
                self._departed = self._departed.plus([old.counts])
        self.members = {}
        while pending:
            process = pending.pop()
            if process.pid not in self.members:
                self.members[process.pid] = process
                pending += children.get(process.pid, ())
        self.counts = self._departed.plus(process.counts for process in self.members.values()).at_least(self.counts)
        self.processes.survey(self.members.keys() - {daemon.pid for daemon in daemons})


class _Job:
    def __init__(self, job_id: str, proc_root: str, since_ms: int, allowance: Allowance) -> None:
        self._id = job_id
        self._allowance = allowance
        self._proc_root = proc_root
        self._steps: dict[tuple[str, int], _Step] = {}
        self._processes = JobProcesses(proc_root, since_ms)
        self._ended = Counts()
        self._peak_bytes = 0

    def read(
        self,
        daemons: dict[str, list[ProcessStat]],
        processes: dict[int, ProcessStat],
        children: dict[int, list[ProcessStat]],
        gpus: Sequence[GpuDevice],
    ) -> JobReading:
        before, self._steps = self._steps, {}
        readings, memories = [], []
        for step_id, roots in sorted(daemons.items()):
            key = step_id, min(root.started_ms for root in roots)
            step = before.pop(key, None) or _Step(
                StepProcesses(self._proc_root, is_extern=step_id == "extern"),
                GroupMemory(self._proc_root, self._allowance),
            )
            self._steps[key] = step
            step.follow(roots, processes, children)
            tasks = [process for process in step.members.values() if process not in roots]
            memory = step.memory.of([(task, read_memory(self._proc_root, task)) for task in tasks])
            memories.append(memory)
            step.peak_bytes = max(step.peak_bytes, memory.resident_bytes)
            is_frozen = bool(tasks) and all(task.state == b"T" for task in tasks)
            usage = usage_of(step.counts, memory, step.peak_bytes, step.processes.traffic, int(is_frozen))
            cpus = step.processes.claims.cpus if step.processes.claims else None
            readings.append(StepReading(id=step_id, usage=usage, cpus=cpus, programs=step.processes.programs))
        for step in before.values():
            self._ended = self._ended.plus([step.counts])
            self._processes.end(step.processes)
        live, memory = self._steps.values(), added_memory(memories)
        self._processes.gather([step.processes for step in live], (one.pid for own in daemons.values() for one in own))
        self._peak_bytes = max(self._peak_bytes, memory.resident_bytes)
        counts = self._ended.plus(step.counts for step in live)
        states = [step.usage.frozen for step in readings if step.id != "extern"]
        usage = usage_of(counts, memory, self._peak_bytes, self._processes.traffic, int(bool(states) and all(states)))
        return self._processes.reading(self._id, usage, tuple(readings), gpus)


def _ancestors(process: ProcessStat, processes: dict[int, ProcessStat]) -> set[int]:
    pids: set[int] = set()
    while process.parent in processes and process.parent not in pids:
        pids.add(process.parent)
        process = processes[process.parent]
    return pids


class NodeJobs:
    """The JobSource of `collect`."""

    def __init__(self, settings: Settings, only_job: str | None = None) -> None:
        managers, proc_root = conventions(settings), settings.path(settings.collector.proc_root)
        self._cgroups = CgroupJobs(managers, proc_root, only_job)
        self._processes = ProcessJobs(managers, proc_root, only_job)

    def read(self, gpus: Sequence[GpuDevice]) -> tuple[JobReading, ...]:
        from_cgroups = self._cgroups.read(gpus)
        if self._cgroups.counts_cpu:
            return tuple(from_cgroups)
        jobs = {job.id: job for job in self._processes.read(gpus)}
        for job in from_cgroups:
            jobs[job.id] = _completed(job, jobs[job.id]) if job.id in jobs else job
        return tuple(jobs.values())

    def close(self) -> None:
        self._cgroups.close()


class Layout(Struct, frozen=True, kw_only=True):
    """For `doctor`."""

    found: bool
    description: str  # what was found, or why nothing was
    remedy: str | None = None


def job_layout(settings: Settings) -> Layout:
    """Which cgroup layout this node has, or why it has none and what to do."""
    root, managers = cgroup_root(settings.path(settings.collector.sys_root)), conventions(settings)
    manager, tops = find_tops(managers)
    if not tops:
        walk = "Jobs are found by walking /proc, which costs more and misses short-lived processes that are orphaned"
        walk = walk if manager.founder else "No job can be seen"
        if not subfolders(str(root)):
            remedy = "Mount the cgroup file system, or name the host's /sys with --sys-root."
            return Layout(found=False, description=f"There are no cgroups in {root}. {walk}.", remedy=remedy)
        who = f"{manager.title} has no" if len(managers) == 1 else "No workload manager has a"
        remedy = f"{manager.remedy} The cgroups may appear only with the first job."
        return Layout(found=False, description=f"{who} cgroup in {root}. {walk}.", remedy=remedy)
    versions = " and ".join(sorted({f"v{top.version}" for top in tops}))
    host = " on a hybrid host" if (root / "unified").is_dir() else ""
    jobs = len({folder.name for top in tops for folder in manager.job_folders(top)})
    where = ", ".join(top.main for top in tops)
    description = (
        f"{manager.title} has cgroups, {versions}{host}, in {where}: {jobs} job{'' if jobs == 1 else 's'} now."
    )
    if closed := [top.main for top in tops if not os.access(top.main, os.R_OK | os.X_OK)]:
        return Layout(found=False, description=f"{closed[0]} cannot be read.", remedy="Run the collector as root.")
    if not all(top.counts_cpu for top in tops):
        description += " They count no CPU time, so that comes from /proc."
        return Layout(found=True, description=description, remedy=manager.remedy)
    return Layout(found=True, description=description)


def _completed(job: JobReading, walked: JobReading) -> JobReading:
    """What a job's cgroups know, with the rest from its processes."""
    steps = {step.id: step for step in walked.steps}
    for step in job.steps:
        steps[step.id] = replace(step, usage=_filled(step.usage, steps.get(step.id, step).usage))
    usage, cpus = _filled(job.usage, walked.usage), job.cpus or walked.cpus
    return replace(job, usage=usage, cpus=cpus, steps=(*steps.values(),), parts=walked.parts)


def _filled(usage: Usage, fallback: Usage) -> Usage:
    return replace(fallback, **{name: value for name, value in asdict(usage).items() if value is not None})
