"""Follows jobs without cgroups, through the processes that descend from the one that started each."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from joulebook.collector.jobs.conventions import Convention, Founded
from joulebook.collector.jobs.hyperqueue import uptime_ms
from joulebook.collector.jobs.process_stat import (
    Counts,
    ProcessStat,
    added_memory,
    read_memory,
    read_stat,
    read_uid,
    usage_of,
)
from joulebook.collector.jobs.processes import JobProcesses, StepProcesses
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, StepReading


class ProcessJobs:
    def __init__(self, conventions: Sequence[Convention], proc_root: Path, only_job: str | None) -> None:
        self._conventions = conventions
        self._proc_root = str(proc_root)
        self._only_job = only_job
        self._jobs: dict[str, _Job] = {}
        self._since_ms = uptime_ms(self._proc_root)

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
            job_id: self._jobs.get(job_id) or _Job(job_id, self._proc_root, self._since_ms) for job_id in daemons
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
    def __init__(self, processes: StepProcesses) -> None:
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
    def __init__(self, job_id: str, proc_root: str, since_ms: int) -> None:
        self._id = job_id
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
            step = before.pop(key, None) or _Step(StepProcesses(self._proc_root, is_extern=step_id == "extern"))
            self._steps[key] = step
            step.follow(roots, processes, children)
            tasks = [process for process in step.members.values() if process not in roots]
            memory = added_memory([read_memory(self._proc_root, task) for task in tasks])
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
