"""Finds the cgroups that hold this node's jobs, and follows those jobs.

A job's counters, and each step's CPU time, are read in every round. The rest is read in the first rounds, and
then the jobs take turns: limits and a step's other counters once in six rounds, and its processes once in twelve.
A step that has not run is passed over.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from joulebook.collector.jobs.cgroups import Counters, Descriptors, JobFolder, Place, is_kernel_folder, subfolders
from joulebook.collector.jobs.conventions import Convention, read_title, step_folders
from joulebook.collector.jobs.hyperqueue import uptime_ms
from joulebook.collector.jobs.processes import JobProcesses, StepProcesses
from joulebook.collector.machine import read_bytes
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, StepReading, Usage

_SURVEY_EVERY_ROUNDS = 6
_SEARCH_EVERY_ROUNDS = 30
_YOUNG_ROUNDS = 3
_MAX_DEPTH = 8
_LEAF_LINKS = 2  # A folder has two links, and one more for each folder in it.


def find_tops(conventions: Sequence[Convention]) -> tuple[Convention, list[Place]]:
    """The first manager that has cgroups here, with those."""
    return next(((one, tops) for one in conventions if (tops := one.tops())), (conventions[0], []))


class CgroupJobs:
    def __init__(self, conventions: Sequence[Convention], proc_root: Path, only_job: str | None) -> None:
        self.counts_cpu = False  # whether the manager has been seen to keep CPU time in cgroups here
        self._conventions = conventions
        self._manager = conventions[0]
        self._proc_root = str(proc_root)
        self._only_job = only_job
        self._descriptors = Descriptors()
        self._tops: list[Place] = []
        self._jobs: dict[str, _Job] = {}
        self._gpu_pids: set[int] = set()
        self._round = 0
        self._search_round = 0
        self._turns = 0
        self._since_ms = uptime_ms(self._proc_root)

    def read(self, gpus: Sequence[GpuDevice]) -> list[JobReading]:
        self._round += 1
        if not self._jobs or not self.counts_cpu or self._round >= self._search_round:
            self._search_round = self._round + _SEARCH_EVERY_ROUNDS
            self._manager, self._tops = find_tops(self._conventions)
            self.counts_cpu |= any(top.counts_cpu for top in self._tops)
        gpu_pids = {process.pid for gpu in gpus for process in gpu.processes}
        has_new_gpu_process = not gpu_pids <= self._gpu_pids
        self._gpu_pids = gpu_pids
        before, self._jobs = self._jobs, {}
        readings = []
        for folder in (folder for top in self._tops for folder in self._manager.job_folders(top)):
            if folder.name in self._jobs or (self._only_job not in (None, folder.name) and not folder.is_sluid):
                continue
            job = self._follow(folder, before)
            if job is not None:
                self._jobs[folder.name] = job
                reading = job.read(self._round, gpus, wants_pids=has_new_gpu_process)
                if reading is not None and self._only_job in (None, reading.id, folder.name):
                    readings.append(reading if self._manager.shows_allocation else _use_alone(reading))
        for job in before.values():
            job.close()
        return readings

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].close()

    def _follow(self, folder: JobFolder, before: dict[str, "_Job"]) -> "_Job | None":
        try:
            status = os.stat(f"{folder.top.main}/{folder.path}")
        except OSError:
            return None
        job = before.get(folder.name)
        # A requeued job has the same name and a new cgroup.
        if job is not None and job.inode == status.st_ino and job.top == folder.top:
            del before[folder.name]
        else:
            self._turns += 1
            self._search_round = 0  # With a node's first job, Slurm may still be making the other hierarchies.
            descriptors = self._descriptors if is_kernel_folder(folder.top.main) else None
            job = _Job(folder, status.st_ino, self._turns, self._proc_root, descriptors, self._since_ms)
        job.note_links(status.st_nlink)
        return job


class _Step:
    def __init__(self, step_id: str, place: Place, proc_root: str, descriptors: Descriptors | None) -> None:
        self.processes = StepProcesses(proc_root, descriptors, is_extern=step_id == "extern")
        self.was_surveyed = False  # in the latest round
        self._id = step_id
        self._place = place
        self._is_live = descriptors is not None
        self._counters = Counters(place, descriptors)
        self._cpus: int | None = None
        self._age = 0
        self._surveyed_age = 0
        self._surveyed_cpu_ms: int | None = None

    def read(self, is_due: bool, wants_pids: bool) -> StepReading | None:
        """None once its cgroup is gone."""
        is_young = self._age < _YOUNG_ROUNDS
        self._age += 1
        if is_young or is_due:
            self._counters.open_missing()
        if is_young or (is_due and not self._is_live):
            self._cpus = self._counters.cpus()
        cpu_ms = self._counters.cpu_ms()
        if cpu_ms is None and not os.path.isdir(self._place.main):
            return None
        # Processes that have not run have not changed.
        has_run = cpu_ms is None or cpu_ms != self._surveyed_cpu_ms or not self._is_live
        if self._is_live and not (is_young or wants_pids or (is_due and has_run)):
            self.was_surveyed = False
            return StepReading(
                id=self._id, usage=Usage(cpu_ms=cpu_ms), cpus=self._cpus, programs=self.processes.programs
            )
        # A program is often started just after its step, so the first turns are not skipped.
        has_rested = self._age - self._surveyed_age > _SURVEY_EVERY_ROUNDS or self._age <= 2 * _SURVEY_EVERY_ROUNDS
        self.was_surveyed = is_young or wants_pids or (is_due and has_run and has_rested)
        if self.was_surveyed:
            self._surveyed_age, self._surveyed_cpu_ms = self._age, cpu_ms
            self.processes.survey(list(_all_pids(self._place.main, is_live=self._is_live)))
        usage = self._counters.usage(self.processes.traffic, self.frozen())
        return StepReading(id=self._id, usage=usage, cpus=self._cpus, programs=self.processes.programs)

    def frozen(self) -> int | None:
        return self._counters.frozen()

    def close(self) -> None:
        self._counters.close()
        self.processes.close()


class _Job:
    def __init__(
        self, folder: JobFolder, inode: int, turn: int, proc_root: str, descriptors: Descriptors | None, since_ms: int
    ) -> None:
        self.inode = inode
        self.top = folder.top
        self._name = folder.name
        self._id = None if folder.is_sluid else folder.name
        self._place = folder.top.below(folder.path)
        self._turn = turn
        self._proc_root = proc_root
        self._descriptors = descriptors
        self._is_live = descriptors is not None
        self._counters = Counters(self._place, descriptors)
        self._loose = StepProcesses(proc_root)
        self._steps: dict[str, _Step] = {}
        self._processes = JobProcesses(proc_root, since_ms, folder.uid)
        self._age = 0
        self._links = 0
        self._steps_changed = True
        self._cpus: int | None = None
        self._memory_limit_bytes: int | None = None

    def note_links(self, links: int) -> None:
        self._steps_changed |= links != self._links or not self._is_live
        self._links = links

    def read(self, round_number: int, gpus: Sequence[GpuDevice], *, wants_pids: bool) -> JobReading | None:
        is_due = self._age < _YOUNG_ROUNDS or (round_number + self._turn) % _SURVEY_EVERY_ROUNDS == 0
        self._age += 1
        if is_due or not self._is_live:
            self._counters.open_missing()
            self._cpus = self._counters.cpus() or self._cpus
            self._memory_limit_bytes = self._counters.memory_limit_bytes()
        if self._steps_changed:
            self._list_steps()
        steps = self._read_steps(is_due, wants_pids)
        if self._steps_changed:  # One has ended, and another may have taken its place.
            self._list_steps()
            steps = self._read_steps(is_due, wants_pids)
        usage = self._counters.usage(self._processes.traffic, self._frozen())
        if usage.cpu_ms is None and not os.path.isdir(self._place.main):
            return None
        if self._id is None:
            self._id = self._find_id()
            if self._id is None:
                return None
        pids = _all_pids(self._place.main, is_live=self._is_live)
        return self._processes.reading(self._id, usage, steps, gpus, pids, self._cpus, self._memory_limit_bytes)

    def close(self) -> None:
        self._counters.close()
        for step in self._steps.values():
            step.close()

    def _frozen(self) -> int | None:
        """Slurm suspends a job by freezing its steps, and leaves the job's own cgroup thawed."""
        state = None
        for step_id, step in self._steps.items():
            if step_id != "extern" and not (state := step.frozen()):
                break
        # The kernel freezes the steps of a frozen job too, so one that is thawed settles it.
        return state if state or (state == 0 and self._is_live) else self._counters.frozen()

    def _list_steps(self) -> None:
        self._steps_changed = False
        folders = step_folders(self._place)
        for step_id in self._steps.keys() - folders.keys():
            ended = self._steps.pop(step_id)
            ended.close()
            self._processes.end(ended.processes)
        for step_id, name in folders.items():
            if step_id not in self._steps:
                self._steps[step_id] = _Step(step_id, self._place.below(name), self._proc_root, self._descriptors)

    def _read_steps(self, is_due: bool, wants_pids: bool) -> tuple[StepReading, ...]:
        readings = []
        has_surveyed = False
        # Slurm puts every process in a step, and the other managers have none.
        if (is_due or wants_pids) and (not self._steps or self._loose.pids or self._age <= _YOUNG_ROUNDS):
            has_surveyed = True
            main = self._place.main
            self._loose.survey(_own_pids(main) if self._steps else list(_all_pids(main, is_live=self._is_live)))
        for step in self._steps.values():
            if reading := step.read(is_due, wants_pids):
                readings.append(reading)
                has_surveyed |= step.was_surveyed
            else:
                self._steps_changed = True
        if has_surveyed:
            self._processes.gather([self._loose, *(step.processes for step in self._steps.values())])
        return tuple(readings)

    def _find_id(self) -> str | None:
        """A SLUID does not hold the job's id, but the title of each step's daemon does."""
        for name in step_folders(self._place).values():
            for pid in _own_pids(f"{self._place.main}/{name}/slurm"):
                if title := read_title(self._proc_root, pid):
                    return title[0]
        # The daemon may be a moment away. After that the name stays, or one job would count as two.
        return None if self._is_live and self._age == 1 else self._name


def _use_alone(reading: JobReading) -> JobReading:
    return replace(reading, user=None, cpus=None, memory_limit_bytes=None)


def _own_pids(folder: str) -> list[int]:
    return [int(word) for word in (read_bytes(f"{folder}/cgroup.procs", 65536) or b"").split() if word.isdigit()]


def _all_pids(folder: str, *, is_live: bool, depth: int = 0) -> Iterator[int]:
    yield from _own_pids(folder)
    try:
        if depth >= _MAX_DEPTH or (is_live and os.stat(folder).st_nlink == _LEAF_LINKS):
            return
    except OSError:
        return
    for name in subfolders(folder):
        yield from _all_pids(f"{folder}/{name}", is_live=is_live, depth=depth + 1)
