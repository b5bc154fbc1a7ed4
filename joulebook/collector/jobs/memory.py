"""The memory of a group of processes, in which a page that several of them map counts once."""

import re
import time
from collections.abc import Callable, Sequence

from joulebook.collector.jobs.process_stat import Memory, ProcessStat
from joulebook.collector.machine import PAGE_BYTES, read_bytes
from joulebook.core.units import MIB, highest

_SHARES = re.compile(rb"\n(Pss|Pss_Anon|Pss_Shmem):\s*(\d+)")
# Less doubt than this is not worth a walk through the page tables.
_LEAST_DOUBT_BYTES = 8 * MIB
_LEAST_DOUBT_SHARE = 0.02
_WALKS_SHARE_OF_A_CORE = 0.005
_WALKS_AT_ONCE_S = 0.25

Process = tuple[ProcessStat, Memory]


class Allowance:
    """The CPU time that walks may take. A walk's cost grows with the memory that is mapped."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._repaid_s = clock, clock()

    def is_left(self) -> bool:
        return self._repaid_s - self._clock() < _WALKS_AT_ONCE_S / _WALKS_SHARE_OF_A_CORE

    def spend(self, cpu_s: float) -> None:
        self._repaid_s = max(self._repaid_s, self._clock()) + cpu_s / _WALKS_SHARE_OF_A_CORE


class GroupMemory:
    """Walks tell each process's share of its pages. Between two, whatever may be new is added, so it errs high."""

    def __init__(self, proc_root: str, allowance: Allowance) -> None:
        self._proc_root, self._allowance = proc_root, allowance
        self._walked: dict[tuple[int, int], Process] = {}
        self._resident_bytes = self._shared_bytes = 0  # of those that were walked

    def of(self, processes: Sequence[Process]) -> Memory:
        sharers = _sharers(processes)
        least = _largest([memory for _, memory in sharers.values()])
        whole_bytes = sum(_mapped_bytes(memory) for _, memory in sharers.values())
        if whole_bytes - _mapped_bytes(least) < _LEAST_DOUBT_BYTES:
            sharers, least = {}, Memory()
            self._walk(sharers)
        resident_bytes, shared_bytes = self._growth_bytes(sharers)
        gone_bytes = sum(_mapped_bytes(then[1]) for key, then in self._walked.items() if key not in sharers)
        freed_bytes = sum(_mapped_bytes(memory) for _, memory in self._walked.values()) - whole_bytes
        doubt_bytes = resident_bytes + shared_bytes + max(gone_bytes, freed_bytes)
        if doubt_bytes > _LEAST_DOUBT_SHARE * (self._resident_bytes + self._shared_bytes) and self._allowance.is_left():
            self._walk(sharers)
            resident_bytes = shared_bytes = 0
        own = [memory for _, memory in sharers.values()]
        resident_bytes = min(self._resident_bytes + resident_bytes, sum(one.resident_bytes for one in own))
        shared_bytes = min(self._shared_bytes + shared_bytes, sum(one.shared_bytes or 0 for one in own))
        # A process that is forked during a walk takes a share that nobody reads.
        together = Memory(max(resident_bytes, least.resident_bytes), max(shared_bytes, least.shared_bytes or 0))
        apart = [memory for process, memory in processes if process.key not in sharers]
        file_bytes = highest(memory.file_bytes for _, memory in processes)
        added = added_memory([*apart, together] if sharers else apart)
        return Memory(added.resident_bytes, added.shared_bytes, file_bytes)

    def _growth_bytes(self, sharers: dict[tuple[int, int], Process]) -> tuple[int, int]:
        """The most that they can have gained since the walk, as memory of their own and as shared memory."""
        resident_bytes = shared_bytes = 0
        for key, (process, memory) in sharers.items():
            then, had = self._walked.get(key, (process, Memory()))
            # A write to an inherited page copies it, which shows as a fault and not in the size.
            copied_bytes = (process.counts.minor_faults - then.counts.minor_faults) * PAGE_BYTES
            resident_bytes += max(memory.resident_bytes - had.resident_bytes, 0) + copied_bytes
            shared_bytes += max((memory.shared_bytes or 0) - (had.shared_bytes or 0), 0)
        return resident_bytes, shared_bytes

    def _walk(self, sharers: dict[tuple[int, int], Process]) -> None:
        began_s = time.thread_time()
        self._walked, self._resident_bytes, self._shared_bytes = sharers, 0, 0
        for process, memory in sharers.values():
            text = read_bytes(f"{self._proc_root}/{process.pid}/smaps_rollup") or b""
            shares = {name: int(kib) * 1024 for name, kib in _SHARES.findall(text)}
            # Older kernels give one sum for all kinds of pages, and another user's process gives none.
            most_bytes = shares.get(b"Pss", _mapped_bytes(memory))
            self._resident_bytes += shares.get(b"Pss_Anon", min(most_bytes, memory.resident_bytes))
            self._shared_bytes += shares.get(b"Pss_Shmem", min(most_bytes, memory.shared_bytes or 0))
        self._allowance.spend(time.thread_time() - began_s)


def _sharers(processes: Sequence[Process]) -> dict[tuple[int, int], Process]:
    """Those that may have pages in common. A process that runs a new program keeps none of its parent's."""
    parents = {process.parent for process, _ in processes if process.is_fork}
    return {
        process.key: (process, memory)
        for process, memory in processes
        if process.is_fork or process.pid in parents or memory.shared_bytes
    }


def _mapped_bytes(memory: Memory) -> int:
    return memory.resident_bytes + (memory.shared_bytes or 0)


def _largest(parts: list[Memory]) -> Memory:
    return Memory(max((one.resident_bytes for one in parts), default=0), highest(one.shared_bytes for one in parts))


def added_memory(parts: list[Memory]) -> Memory:
    """Of groups that share nothing but files, whose pages the kernel can drop."""
    shared = [part.shared_bytes for part in parts if part.shared_bytes is not None]
    return Memory(
        sum(part.resident_bytes for part in parts),
        sum(shared) if shared else None,
        highest(part.file_bytes for part in parts),
    )
