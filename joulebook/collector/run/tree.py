"""Counts what a command's processes use, each once, and recognises commands whose work runs elsewhere."""

import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from msgspec import Struct

from joulebook.collector.jobs.gpus import GpuHolder
from joulebook.collector.jobs.hyperqueue import WORKER_PROGRAM, HyperQueueTasks
from joulebook.collector.jobs.process_stat import read_stat
from joulebook.collector.machine import TICKS_PER_S, host_name, read_bytes
from joulebook.collector.run.allocation import Allocation
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.collector.sensors.readings import WHOLE_DEVICE_PPM
from joulebook.core.samples import JobReading, Usage, merged_programs

_MEMORY = re.compile(rb"^(VmHWM|RssAnon|RssFile|RssShmem):\s*(\d+)", re.MULTILINE)
_TRAFFIC = re.compile(rb"^(read_bytes|write_bytes): (\d+)", re.MULTILINE)


class Counters(Struct, frozen=True, gc=False):
    """What a process has used, with the children that it has waited for."""

    user_s: float = 0
    system_s: float = 0
    minor_faults: int = 0
    major_faults: int = 0
    read_bytes: int = 0
    write_bytes: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


class Process(Struct, frozen=True, gc=False, kw_only=True):
    pid: int
    parent: int
    program: str
    counters: Counters
    is_zombie: bool = False
    leads_session: bool = False
    discards_children: bool = False  # it ignores SIGCHLD, so their counters never become its own
    resident_bytes: int = 0
    shared_bytes: int = 0
    file_bytes: int = 0
    peak_bytes: int = 0


def has_proc() -> bool:
    return os.path.exists("/proc/self/stat")


def descendants(strangers: Collection[int | None]) -> tuple[list[Process], bool]:
    """Every descendant but the strangers and theirs, and whether none ended during the walk.

    A parent is read before its children, so one that ends meanwhile may be missed and is never counted twice.
    """
    read = _from_proc if has_proc() else _from_psutil
    children = _listed_children if os.path.exists("/proc/thread-self/children") else _ChildrenByScan()
    found: dict[int, Process] = {}
    waiting = [pid for pid in children(os.getpid()) if pid not in strangers]
    is_whole = True
    while waiting:
        pid = waiting.pop()
        if pid in found:
            continue
        below = children(pid)
        if (process := read(pid)) is None:
            is_whole = False
            continue
        found[pid] = process
        waiting += below
    return list(found.values()), is_whole


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listed:
                children += map(int, listed.read().split())
    return children


class _ChildrenByScan:
    """For kernels that do not list a process's children."""

    def __init__(self) -> None:
        import psutil

        self._children: dict[int, list[int]] = {}
        for process in psutil.process_iter(["ppid"]):
            self._children.setdefault(process.info["ppid"], []).append(process.pid)

    def __call__(self, pid: int) -> list[int]:
        return self._children.get(pid, [])


def _from_proc(pid: int) -> Process | None:
    stat = read_stat("/proc", pid)
    if stat is None or stat.state == b"X":  # A dead process's counters are its parent's already.
        return None
    minor_faults, major_faults = sum(stat.minor_faults), sum(stat.major_faults)
    user_s, system_s = sum(stat.user_ticks) / TICKS_PER_S, sum(stat.system_ticks) / TICKS_PER_S
    memory = {name: int(kib) * 1024 for name, kib in _MEMORY.findall(read_bytes(f"/proc/{pid}/status") or b"")}
    traffic = {name: int(moved) for name, moved in _TRAFFIC.findall(read_bytes(f"/proc/{pid}/io") or b"")}
    return Process(
        pid=pid,
        parent=stat.parent,
        program=stat.name,
        counters=Counters(
            user_s, system_s, minor_faults, major_faults, traffic.get(b"read_bytes", 0), traffic.get(b"write_bytes", 0)
        ),
        is_zombie=stat.state == b"Z",
        leads_session=stat.leads_session,
        discards_children=bool(stat.ignored_signals >> (signal.SIGCHLD - 1) & 1),
        resident_bytes=memory.get(b"RssAnon", 0),
        shared_bytes=memory.get(b"RssShmem", 0),
        file_bytes=memory.get(b"RssFile", 0),
        peak_bytes=memory.get(b"VmHWM", 0),
    )


def _from_psutil(pid: int) -> Process | None:
    import psutil

    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times = process.cpu_times()
            return Process(
                pid=pid,
                parent=process.ppid(),
                program=process.name(),
                counters=Counters(times.user + times.children_user, times.system + times.children_system),
                resident_bytes=process.memory_info().rss,
            )
    except psutil.Error:
        return None


_BLOCK_BYTES = 512
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_WALKS = 3
_MAX_NAMES = 10_000


class CommandTree:
    """A JobSource with one job. One thread may read it while another reaps."""

    def __init__(self, pid: int, allocation: Allocation, helper_pid: Callable[[], int | None]) -> None:
        """Make it before the command starts. `helper_pid` names a child of ours that is no part of the command."""
        self.lock = threading.Lock()  # Hold it to change which children this process has.
        self.has_started = False
        self.counters = Counters()  # at the latest look
        self.peak_memory_bytes = 0
        self.names: set[str] = set()  # of every program that was seen
        self.programs: tuple[str, ...] = ()
        self.still_running = 0
        self.gpus: float = allocation.gpus or 0  # a slice is a fraction
        self._gpu_holder = GpuHolder()
        self._tasks = HyperQueueTasks("/proc", 0)
        self._allocation = allocation
        self._helper_pid = helper_pid
        # A shell that became this process by exec may have left it children.
        self._strangers = {process.pid for process in descendants([pid, helper_pid()])[0]}
        self._ended = Counters()
        self._discardable: dict[int, Process] = {}
        # The command's process began as a copy of this one, and the kernel keeps that size as its peak.
        self._own_peak_bytes = _own_peak_bytes()

    def reap(self) -> list[tuple[int, int]]:
        """The pid and wait status of each child that has ended, stopped or continued."""
        changes = []
        with self.lock:
            while True:
                try:
                    pid, status, used = os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                except ChildProcessError:
                    break
                if not pid:
                    break
                changes.append((pid, status))
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    self._count_ended(pid, used)
        return changes

    def read(self, gpus: Sequence[GpuDevice]) -> tuple[JobReading, ...]:
        processes = self.look() if self.has_started else []
        counters, allocation = self.counters, self._allocation
        resident_bytes, shared_bytes, file_bytes = _memory(processes)
        usage = Usage(
            cpu_ms=round((counters.user_s + counters.system_s) * 1000),
            user_ms=round(counters.user_s * 1000),
            system_ms=round(counters.system_s * 1000),
            resident_bytes=resident_bytes,
            shared_bytes=shared_bytes,
            cache_bytes=file_bytes,
            peak_bytes=self.peak_memory_bytes,
            read_bytes=counters.read_bytes,
            write_bytes=counters.write_bytes,
            minor_faults=counters.minor_faults,
            major_faults=counters.major_faults,
        )
        pids = {process.pid for process in processes}
        count, holds = self._gpu_holder.holds(allocation.raw_id, pids, allocation.claims, gpus)
        if holds and len(holds) >= (allocation.gpus or 0):
            self.gpus = sum(hold.share_ppm for hold in holds) / WHOLE_DEVICE_PPM
        may_have_tasks = self._tasks or any(one.leads_session or one.program == WORKER_PROGRAM for one in processes)
        reading = JobReading(
            id=allocation.raw_id,
            usage=usage,
            user=allocation.user,
            cpus=allocation.cpus,
            memory_limit_bytes=allocation.memory_bytes,
            gpus=max(allocation.gpus or 0, count or 0),
            holds=holds,
            parts=self._tasks.read(pids) if may_have_tasks else (),
            programs=self.programs,
        )
        return (reading,)

    def look(self) -> list[Process]:
        """Brings the counters, the peak and the programs up to date."""
        with self.lock:
            for _ in range(_WALKS):
                processes, is_whole = descendants({*self._strangers, self._helper_pid()})
                if is_whole:
                    break
            self._count_discarded(processes)
            total = sum((process.counters for process in processes), self._ended)
            # A process that ends during the walk is missed until the next, and a counter must not fall.
            self.counters = Counters(
                *(max(getattr(total, name), getattr(self.counters, name)) for name in Counters.__struct_fields__)
            )
            peaks = [self.peak_memory_bytes, sum(_memory(processes)), *(process.peak_bytes for process in processes)]
            self.peak_memory_bytes = max(peaks)
        names = {process.program for process in processes}
        if len(self.names) < _MAX_NAMES:
            self.names |= names
        self.programs = merged_programs(self.programs, tuple(names))
        self.still_running = sum(not process.is_zombie for process in processes)
        return processes

    def _count_ended(self, pid: int, used: resource.struct_rusage) -> None:
        if pid in self._strangers or pid == self._helper_pid():
            self._strangers.discard(pid)
            return
        self._discardable.pop(pid, None)
        self._ended += Counters(
            used.ru_utime,
            used.ru_stime,
            used.ru_minflt,
            used.ru_majflt,
            used.ru_inblock * _BLOCK_BYTES,
            used.ru_oublock * _BLOCK_BYTES,
        )
        if used.ru_maxrss * _MAXRSS_UNIT_BYTES > self._own_peak_bytes:
            self.peak_memory_bytes = max(self.peak_memory_bytes, used.ru_maxrss * _MAXRSS_UNIT_BYTES)

    def _count_discarded(self, processes: list[Process]) -> None:
        """Nobody inherits the counters of a child whose parent ignores SIGCHLD, so its last reading stands."""
        alive = {process.pid for process in processes}
        for pid, process in self._discardable.items():
            if pid not in alive:
                self._ended += process.counters
        parents = {process.pid for process in processes if process.discards_children}
        self._discardable = {process.pid: process for process in processes if process.parent in parents}


def _memory(processes: list[Process]) -> tuple[int, int, int]:
    """Resident, shared and file-backed bytes. The last two are mostly the same pages in every process."""
    return (
        sum(process.resident_bytes for process in processes),
        max((process.shared_bytes for process in processes), default=0),
        max((process.file_bytes for process in processes), default=0),
    )


def _own_peak_bytes() -> int:
    """Not from getrusage where it can be helped: that starts at the size of whatever started this process."""
    try:
        with open("/proc/self/status", "rb") as status:
            if found := re.search(rb"VmHWM:\s*(\d+)", status.read()):
                # The kernel's counts of resident pages lag a little behind one another.
                return int(found[1]) * 1024 + 2**21
    except OSError:
        pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES


# A daemon starts their tasks, even on this node.
_THROUGH_A_DAEMON = frozenset({"srun", "aprun", "jsrun", "ibrun", "docker"})
# These talk to a daemon too, but `flux start` runs an instance of its own below the command.
_FLUX_LAUNCHES = frozenset({"run", "submit", "bulksubmit", "batch", "alloc"})
_MPI = frozenset({"mpirun", "mpiexec", "orterun", "prterun"})
_REMOTE_SHELLS = frozenset({"ssh", "rsh", "oarsh", "blaunch", "qrsh", "pbs_tmrsh"})
_HOST_OPTIONS = frozenset({"H", "host", "hosts"})
_HOST_FILE_OPTIONS = frozenset({"hostfile", "machinefile"})


def unseen_launcher(words: Sequence[str], seen: Collection[str], allocation: Allocation) -> str | None:
    """The program, out of the command and those seen under it, that started work where it cannot be sampled."""
    first = os.path.basename(words[0])
    names = {name.partition(".")[0] for name in (first, *seen) if not name.endswith((".sh", ".py"))}
    if launchers := names & _THROUGH_A_DAEMON:
        return min(launchers)
    if first == "flux" and _FLUX_LAUNCHES.intersection(words[1:2]):
        return first
    launchers = names & _MPI
    if launchers and (allocation.job_nodes > 1 or names & _REMOTE_SHELLS or _names_other_hosts(words)):
        return min(launchers)
    return first if first in _REMOTE_SHELLS else None


def _names_other_hosts(words: Sequence[str]) -> bool:
    for word, following in zip(words, [*words[1:], ""]):
        option, _, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            continue
        if option in _HOST_FILE_OPTIONS:
            return True
        if option in _HOST_OPTIONS:
            hosts = {host.partition(":")[0].partition(".")[0] for host in (value or following).split(",")}
            if not hosts <= {"localhost", "127", host_name()}:
                return True
    return False
