"""What /proc says of one process, and the sums of several."""

import os
import re
import signal
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from joulebook.collector.machine import PAGE_BYTES, TICKS_PER_S, read_bytes
from joulebook.core.samples import Usage
from joulebook.core.text import printable

_MEMORY = re.compile(rb"\n(VmHWM|RssAnon|RssFile|RssShmem):\s*(\d+)")  # Its first line is the name.
_UID = re.compile(rb"^Uid:\s+(\d+)", re.MULTILINE)
_READ_BYTES = re.compile(rb"\nread_bytes: (\d+)")
_WRITTEN_BYTES = re.compile(rb"\nwrite_bytes: (\d+)")
_ENVIRONMENT_BYTES = 2**20
_SIGCHLD_BIT = 1 << signal.SIGCHLD - 1
_FORKED_BIT = 0x40  # the kernel's PF_FORKNOEXEC

Traffic = tuple[int | None, int | None]  # bytes read and written


class Counts(Struct, frozen=True, gc=False):
    """What a process has used, with the children that it has waited for."""

    user_ms: float = 0
    system_ms: float = 0
    minor_faults: int = 0
    major_faults: int = 0
    read_bytes: int = 0  # These two are not in its `stat`.
    write_bytes: int = 0

    @property
    def cpu_ms(self) -> float:
        return self.user_ms + self.system_ms

    def plus(self, others: Iterable["Counts"]) -> "Counts":
        return Counts(*map(sum, zip(astuple(self), *map(astuple, others))))

    def at_least(self, earlier: "Counts") -> "Counts":
        """A process that ends during a walk is missed until the next, which must not look like a reset."""
        return Counts(*map(max, astuple(self), astuple(earlier)))


class Memory(Struct, frozen=True, gc=False):
    resident_bytes: int = 0
    shared_bytes: int | None = None
    file_bytes: int | None = None
    peak_bytes: int = 0


class ProcessStat(Struct, frozen=True, gc=False):
    pid: int
    parent: int
    name: str
    counts: Counts
    children_ms: int = 0  # the part of its CPU time that its children used
    state: bytes = b""
    leads_session: bool = False
    discards_children: bool = False  # It ignores SIGCHLD, so their counts never become its own.
    started_ms: int = 0  # since boot
    resident_pages: int = 0
    is_fork: bool = False  # It still runs its parent's program.

    @property
    def key(self) -> tuple[int, int]:
        """A pid alone can be used again."""
        return self.pid, self.started_ms


def read_stat(proc_root: str, pid: int) -> ProcessStat | None:
    # The name, in brackets, may hold spaces and brackets of its own.
    head, _, tail = (read_bytes(f"{proc_root}/{pid}/stat", 1024) or b"").rpartition(b")")
    fields = [b"", b"", b"", *tail.split()]  # numbered as in proc(5)
    try:
        children_user, children_system = int(fields[16]), int(fields[17])
        counts = Counts(
            user_ms=(int(fields[14]) + children_user) * 1000 // TICKS_PER_S,
            system_ms=(int(fields[15]) + children_system) * 1000 // TICKS_PER_S,
            minor_faults=int(fields[10]) + int(fields[11]),
            major_faults=int(fields[12]) + int(fields[13]),
        )
        return ProcessStat(
            pid=pid,
            parent=int(fields[4]),
            name=head.partition(b"(")[2].decode(errors="replace"),
            counts=counts,
            children_ms=(children_user + children_system) * 1000 // TICKS_PER_S,
            state=fields[3],
            leads_session=int(fields[6]) == pid,
            discards_children=len(fields) > 33 and int(fields[33]) & _SIGCHLD_BIT != 0,
            started_ms=int(fields[22]) * 1000 // TICKS_PER_S,
            resident_pages=int(fields[24]),
            is_fork=int(fields[9]) & _FORKED_BIT != 0,
        )
    except (ValueError, IndexError):
        return None


def read_memory(proc_root: str, process: ProcessStat) -> Memory:
    status = read_bytes(f"{proc_root}/{process.pid}/status") or b""
    sizes = {name: int(kib) * 1024 for name, kib in _MEMORY.findall(status)}
    resident_bytes = sizes.get(b"RssAnon", process.resident_pages * PAGE_BYTES)
    return Memory(resident_bytes, sizes.get(b"RssShmem"), sizes.get(b"RssFile"), sizes.get(b"VmHWM", 0))


def read_environment(proc_root: str, pid: int) -> bytes:
    """With a NUL before each variable, the first too. Empty where it cannot be read."""
    environment = read_bytes(f"{proc_root}/{pid}/environ", _ENVIRONMENT_BYTES)
    return b"\0" + environment if environment else b""


def read_uid(proc_root: str, pid: int) -> int | None:
    """The real user, which a set-uid program does not change."""
    if found := _UID.search(read_bytes(f"{proc_root}/{pid}/status", 1024) or b""):
        return int(found[1])
    try:
        return os.stat(f"{proc_root}/{pid}").st_uid
    except OSError:
        return None


def read_name(proc_root: str, pid: int) -> str:
    name = read_bytes(f"{proc_root}/{pid}/comm", 64)
    if name is None:
        name = (read_bytes(f"{proc_root}/{pid}/stat", 96) or b"").partition(b"(")[2].rpartition(b")")[0]
    return printable(name.removesuffix(b"\n").decode(errors="replace"))


def traffic_in(text: bytes) -> Traffic:
    """The sums over one /proc/PID/io, or several."""
    read = _READ_BYTES.findall(text)
    return (sum(map(int, read)), sum(map(int, _WRITTEN_BYTES.findall(text)))) if read else (None, None)


def usage_of(counts: Counts, memory: Memory, peak_bytes: int, traffic: Traffic, frozen: int | None = None) -> Usage:
    return Usage(
        cpu_ms=round(counts.cpu_ms),
        user_ms=round(counts.user_ms),
        system_ms=round(counts.system_ms),
        resident_bytes=memory.resident_bytes,
        shared_bytes=memory.shared_bytes,
        cache_bytes=memory.file_bytes,
        peak_bytes=peak_bytes,
        read_bytes=traffic[0],
        write_bytes=traffic[1],
        minor_faults=counts.minor_faults,
        major_faults=counts.major_faults,
        frozen=frozen,
    )
