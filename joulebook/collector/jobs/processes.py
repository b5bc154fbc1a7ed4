"""What is learnt from a job's processes. No environment and no command line is kept."""

import os
import pwd
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial

from joulebook.collector.jobs.cgroups import Descriptors
from joulebook.collector.jobs.gpus import Claims, GpuHolder, claims_in
from joulebook.collector.jobs.hyperqueue import TASK_MARK, WORKER_PROGRAM, HyperQueueTasks
from joulebook.collector.jobs.process_stat import Traffic, read_environment, read_name, read_uid, traffic_in
from joulebook.collector.machine import read_bytes
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, StepReading, Usage, merged_programs
from joulebook.core.text import printable

STEP_DAEMON = "slurmstepd"

_ENVIRONMENTS_PER_STEP = 8
# A process can turn into another program at any time, so each survey asks a few old ones again.
_NAMES_RECHECKED = 2


class StepProcesses:
    """Follows the processes of one step from survey to survey."""

    def __init__(self, proc_root: str, descriptors: Descriptors | None = None, *, is_extern: bool = False) -> None:
        self.pids: Collection[int] = ()
        self.programs: tuple[str, ...] = ()
        self.traffic: Traffic = (None, None)
        self.claims: Claims | None = None
        self.uid: int | None = None
        self.has_hyperqueue = False
        self._proc_root = proc_root
        self._is_extern = is_extern
        self._names: dict[int, str] = {}
        self._asked: set[int] = set()
        self._turn = 0
        self._descriptors = descriptors
        self._io_files: dict[int, int | str] = {}

    def survey(self, pids: Collection[int]) -> None:
        self.pids = pids
        self._read_names(pids)
        own = [pid for pid, name in self._names.items() if name != STEP_DAEMON]
        if self._is_extern:  # Slurm's own placeholder sleeps there. Logins that it adopts are the user's.
            own = [pid for pid in own if self._names[pid] != "sleep" or read_uid(self._proc_root, pid) != 0]
        self.programs = merged_programs((), tuple(filter(None, map(self._names.get, own))))
        self._read_traffic(own)
        self.has_hyperqueue |= WORKER_PROGRAM in self._names.values()
        for pid in own:
            if len(self._asked) >= _ENVIRONMENTS_PER_STEP:
                break
            if pid not in self._asked:
                self._asked.add(pid)
                if environment := read_environment(self._proc_root, pid):
                    self.claims = claims_in(partial(_variable, environment)).merged(self.claims)
                    self.has_hyperqueue |= TASK_MARK in environment  # A worker in Python has another name.
                if not self.uid and (uid := read_uid(self._proc_root, pid)) is not None:
                    self.uid = uid

    def _read_names(self, pids: Collection[int]) -> None:
        known, names = self._names, {}
        self._turn += 1
        period = max(1, len(pids) // _NAMES_RECHECKED)
        for index, pid in enumerate(sorted(pids)):
            name = known.get(pid)
            if name is None or name == STEP_DAEMON or (index + self._turn) % period == 0:
                name = read_name(self._proc_root, pid)
            names[pid] = name
        self._names = names

    def _read_traffic(self, pids: Iterable[int]) -> None:
        # A parent takes over the counts of the children it has waited for, so the living hold the step's total.
        kept, texts = {}, []
        for pid in pids:
            source = self._io_files.pop(pid, None)
            if source is None:
                path = f"{self._proc_root}/{pid}/io"
                source = self._descriptors.keep(path) if self._descriptors else path
            try:
                texts.append(os.pread(source, 400, 0) if isinstance(source, int) else read_bytes(source) or b"")
                kept[pid] = source
            except OSError:  # It has ended.
                self._io_files[pid] = source
        self.close()
        self._io_files = kept
        read, written = traffic_in(b"\n".join([b"", *texts]))
        if read is not None:
            self.traffic = max(read, self.traffic[0] or 0), max(written or 0, self.traffic[1] or 0)

    def close(self) -> None:
        while self._descriptors and self._io_files:
            self._descriptors.release(self._io_files.popitem()[1])


class JobProcesses:
    """What the processes of a job's steps tell of the whole job."""

    def __init__(self, proc_root: str, since_ms: int, uid: int | None = None) -> None:
        self.traffic: Traffic = (None, None)
        self._ended_traffic: Traffic = (None, None)
        self._uid = uid
        self._pids: set[int] = set()
        self._programs: tuple[str, ...] = ()
        self._claims: Claims | None = None
        self._holder = GpuHolder()
        self._new_tasks = partial(HyperQueueTasks, proc_root, since_ms)
        self._tasks: HyperQueueTasks | None = None

    def end(self, step: StepProcesses) -> None:
        self._ended_traffic = _added_traffic([self._ended_traffic, step.traffic])

    def gather(self, steps: Sequence[StepProcesses], daemons: Iterable[int] = ()) -> None:
        """Takes in the latest surveys of all the steps that have not ended."""
        self._pids = set(daemons).union(*(step.pids for step in steps))
        self._programs = merged_programs((), tuple(name for step in steps for name in step.programs))
        self.traffic = _added_traffic([self._ended_traffic, *(step.traffic for step in steps)])
        for step in steps:
            if step.has_hyperqueue and self._tasks is None:
                self._tasks = self._new_tasks()
            if step.claims:
                self._claims = step.claims.merged(self._claims)
            if not self._uid and step.uid is not None:
                self._uid = step.uid

    def reading(
        self,
        job_id: str,
        usage: Usage,
        steps: tuple[StepReading, ...],
        gpus: Sequence[GpuDevice],
        pids_now: Iterable[int] | None = None,
        cpus: int | None = None,
        memory_limit_bytes: int | None = None,
    ) -> JobReading:
        """`pids_now` is for a job whose surveys may be some rounds old. It is gone through only for HyperQueue."""
        gpu_count, holds = self._holder.holds(job_id, self._pids, self._claims, gpus)
        return JobReading(
            id=job_id,
            usage=usage,
            user=None if self._uid is None else user_name(self._uid),
            cpus=cpus or (self._claims.cpus if self._claims else None),
            memory_limit_bytes=memory_limit_bytes,
            gpus=gpu_count,
            holds=holds,
            steps=steps,
            parts=() if self._tasks is None else self._tasks.read(pids_now or self._pids),
            programs=self._programs,
        )


def _added_traffic(parts: Iterable[Traffic]) -> Traffic:
    known = [part for part in parts if part[0] is not None]
    return (sum(part[0] or 0 for part in known), sum(part[1] or 0 for part in known)) if known else (None, None)


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)


def _variable(environment: bytes, name: str) -> str:
    return environment.partition(b"\0%b=" % name.encode())[2].partition(b"\0")[0].decode("ascii", "replace")
