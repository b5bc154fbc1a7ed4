"""Follows jobs without cgroups, through the processes that descend from the one that started each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from joulebook.collector.jobs.cgroups import Traffic
from joulebook.collector.jobs.conventions import Convention, Founded
from joulebook.collector.jobs.gpus import Claims, GpuHolder
from joulebook.collector.jobs.hyperqueue import HyperQueueTasks, uptime_ms
from joulebook.collector.jobs.process_stat import ProcessStat, read_stat
from joulebook.collector.jobs.processes import StepProcesses, added_traffic, read_uid, user_name
from joulebook.collector.machine import PAGE_BYTES, TICKS_PER_S, read_bytes
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, StepReading, Usage, merged_programs

_MEMORY = re.compile(rb"^Rss(Anon|Shmem|File):\s*(\d+)", re.MULTILINE)

# User ticks, system ticks, minor faults and major faults, each with those of the children waited for.
_Counts = tuple[int, ...]
_NOTHING: _Counts = (0, 0, 0, 0)
_Memory = tuple[int, int | None, int | None]  # resident, shared and file-backed bytes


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
        self.counts = _NOTHING
        self.peak_bytes = 0
        self._departed = _NOTHING

    def follow(
        self, daemons: list[ProcessStat], processes: dict[int, ProcessStat], children: dict[int, list[ProcessStat]]
    ) -> None:
        pending = list(daemons)
        for old in self.members.values():
            now = processes.get(old.pid)
            if now is not None and now.started_ticks == old.started_ticks:
                pending.append(now)  # It stays the step's even if it has been orphaned.
            elif old.parent not in self.members:  # No member has taken over its counts.
                self._departed = _added([self._departed, _counts(old)])
        self.members = {}
        while pending:
            process = pending.pop()
            if process.pid not in self.members:
                self.members[process.pid] = process
                pending += children.get(process.pid, ())
        # A child that ends during the walk is missed for one round, which must not look like a reset.
        total = _added([self._departed, *(_counts(process) for process in self.members.values())])
        self.counts = tuple(map(max, self.counts, total))
        self.processes.survey(self.members.keys() - {daemon.pid for daemon in daemons})


class _Job:
    def __init__(self, job_id: str, proc_root: str, since_ms: int) -> None:
        self._id = job_id
        self._proc_root = proc_root
        self._steps: dict[tuple[str, int], _Step] = {}
        self._holder = GpuHolder()
        self._tasks = HyperQueueTasks(proc_root, since_ms)
        self._ended = _NOTHING
        self._ended_traffic: Traffic = (None, None)
        self._peak_bytes = 0
        self._claims: Claims | None = None
        self._uid: int | None = None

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
            key = step_id, min(root.started_ticks for root in roots)
            step = before.pop(key, None) or _Step(StepProcesses(self._proc_root, is_extern=step_id == "extern"))
            self._steps[key] = step
            step.follow(roots, processes, children)
            tasks = [process for process in step.members.values() if process not in roots]
            memory = _added_memory([_read_memory(self._proc_root, task) for task in tasks])
            memories.append(memory)
            step.peak_bytes = max(step.peak_bytes, memory[0])
            is_frozen = bool(tasks) and all(task.state == b"T" for task in tasks)
            usage = _usage(step.counts, memory, step.peak_bytes, step.processes.traffic, is_frozen)
            claims = step.processes.claims
            cpus = claims.cpus if claims else None
            readings.append(StepReading(id=step_id, usage=usage, cpus=cpus, programs=step.processes.programs))
            self._claims = claims.merged(self._claims) if claims else self._claims
            if not self._uid and step.processes.uid is not None:
                self._uid = step.processes.uid
        for step in before.values():
            self._ended = _added([self._ended, step.counts])
            self._ended_traffic = added_traffic([self._ended_traffic, step.processes.traffic])
        return self._reading(tuple(readings), _added_memory(memories), gpus)

    def _reading(self, steps: tuple[StepReading, ...], memory: _Memory, gpus: Sequence[GpuDevice]) -> JobReading:
        live = self._steps.values()
        self._peak_bytes = max(self._peak_bytes, memory[0])
        counts = _added([self._ended, *(step.counts for step in live)])
        traffic = added_traffic([self._ended_traffic, *(step.processes.traffic for step in live)])
        states = [step.usage.frozen for step in steps if step.id != "extern"]
        pids = {pid for step in live for pid in step.members}
        gpu_count, holds = self._holder.holds(self._id, pids, self._claims, gpus)
        has_tasks = self._tasks or any(step.processes.has_hyperqueue for step in live)
        return JobReading(
            id=self._id,
            usage=_usage(counts, memory, self._peak_bytes, traffic, bool(states) and all(states)),
            user=None if self._uid is None else user_name(self._uid),
            cpus=self._claims.cpus if self._claims else None,
            gpus=gpu_count,
            holds=holds,
            steps=steps,
            parts=self._tasks.read(pids) if has_tasks else (),
            programs=merged_programs((), tuple(name for step in steps for name in step.programs)),
        )


def _counts(process: ProcessStat) -> _Counts:
    return sum(process.user_ticks), sum(process.system_ticks), sum(process.minor_faults), sum(process.major_faults)


def _ancestors(process: ProcessStat, processes: dict[int, ProcessStat]) -> set[int]:
    pids: set[int] = set()
    while process.parent in processes and process.parent not in pids:
        pids.add(process.parent)
        process = processes[process.parent]
    return pids


def _read_memory(proc_root: str, process: ProcessStat) -> _Memory:
    status = read_bytes(f"{proc_root}/{process.pid}/status") or b""
    sizes = {name: int(kib) * 1024 for name, kib in _MEMORY.findall(status)}
    return sizes.get(b"Anon", process.resident_pages * PAGE_BYTES), sizes.get(b"Shmem"), sizes.get(b"File")


def _added_memory(parts: list[_Memory]) -> _Memory:
    # Processes map the same shared pages, so a sum would count those many times. The largest is a lower bound.
    shared = max((part[1] for part in parts if part[1] is not None), default=None)
    cache = max((part[2] for part in parts if part[2] is not None), default=None)
    return sum(part[0] for part in parts), shared, cache


def _added(parts: Iterable[_Counts]) -> _Counts:
    return tuple(map(sum, zip(*parts)))


def _usage(counts: _Counts, memory: _Memory, peak_bytes: int, traffic: Traffic, is_frozen: bool) -> Usage:
    user_ms, system_ms = (ticks * 1000 // TICKS_PER_S for ticks in counts[:2])
    return Usage(
        cpu_ms=user_ms + system_ms,
        user_ms=user_ms,
        system_ms=system_ms,
        resident_bytes=memory[0],
        shared_bytes=memory[1],
        cache_bytes=memory[2],
        peak_bytes=peak_bytes,
        read_bytes=traffic[0],
        write_bytes=traffic[1],
        minor_faults=counts[2],
        major_faults=counts[3],
        frozen=int(is_frozen),
    )
