"""Cgroups under v1 or v2, whoever made them, and their counters."""

import os
import resource
from collections.abc import Iterable
from glob import escape, glob
from pathlib import Path
from typing import Literal

from msgspec import Struct

from joulebook.collector.jobs.process_stat import Traffic
from joulebook.collector.machine import TICKS_PER_S, count_cpus, read_bytes
from joulebook.core.samples import Usage

_V1_CONTROLLERS = {
    "cpuacct": ("cpuacct", "cpu,cpuacct", "cpuacct,cpu"),
    "freezer": ("freezer",),
    "memory": ("memory",),
    "cpuset": ("cpuset",),
}
_V1_FILES = (
    ("cpuacct", "cpuacct.usage"),
    ("freezer", "freezer.state"),
    ("cpuacct", "cpuacct.stat"),
    ("memory", "memory.stat"),
    ("memory", "memory.max_usage_in_bytes"),
)
_V2_FILES = ("cpu.stat", "cgroup.events", "memory.stat", "memory.peak", "io.stat", "io.pressure")
_CPU, _STATE = 0, 1  # their places in both lists
_V2_MEMORY: tuple[bytes, ...] = (b"anon ", b"shmem ", b"file ", b"pgfault ", b"pgmajfault ")
_V1_MEMORY = (b"rss ", b"shmem ", b"cache ", b"pgfault ", b"pgmajfault ")
# The plain names leave out the cgroups below, which is where the processes are.
_V1_TOTALS = tuple(b"total_" + name for name in _V1_MEMORY)
_FILE_BYTES = 8192
_NO_LIMIT_BYTES = 2**60  # v1 writes "no limit" as a number near 2**63


class Place(Struct, frozen=True):
    """One cgroup, which under v1 is a folder in each controller's hierarchy."""

    version: Literal[1, 2]
    main: str  # the folder that shows whether it exists, and what is below it
    folders: dict[str, str]  # by v1 controller; empty under v2

    def below(self, name: str) -> "Place":
        return Place(self.version, f"{self.main}/{name}", {key: f"{path}/{name}" for key, path in self.folders.items()})

    @property
    def counts_cpu(self) -> bool:
        return self.version == 2 or "cpuacct" in self.folders


class JobFolder(Struct, frozen=True):
    name: str  # the raw id, or the SLUID
    top: Place
    path: str  # below the top
    uid: int | None = None
    is_sluid: bool = False


def cgroup_root(sys_root: Path) -> Path:
    return sys_root / "fs/cgroup"


def v1_places(sys_root: Path, patterns: Iterable[str]) -> list[Place]:
    """The cgroups whose path within a controller's hierarchy matches one of the glob patterns."""
    by_path: dict[str, dict[str, str]] = {}
    for pattern in patterns:
        for controller, mounts in _V1_CONTROLLERS.items():
            for hierarchy in (f"{cgroup_root(sys_root)}/{mount}" for mount in mounts):
                for path in sorted(glob(f"{escape(hierarchy)}/{pattern}")):
                    by_path.setdefault(path.removeprefix(hierarchy), {}).setdefault(controller, path)
    return [Place(1, next(iter(folders.values())), folders) for folders in by_path.values()]


def v2_places(sys_root: Path, patterns: Iterable[str]) -> list[Place]:
    root = cgroup_root(sys_root)
    paths = {path for pattern in patterns for path in glob(f"{escape(str(root))}/{pattern}")}
    # On a v1 host systemd mirrors a unit into hierarchies that have none of v2's files.
    return [Place(2, path, {}) for path in sorted(paths) if not path.startswith(f"{root}/systemd/")]


def subfolders(path: str) -> list[str]:
    try:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


class Descriptors:
    """Keeps files open until half the process's limit is spent."""

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._spare = 2**16 if limit == resource.RLIM_INFINITY else limit // 2

    def keep(self, path: str) -> int | str:
        """A descriptor; or the path, to be opened for each read; or "" for a file that is missing."""
        if self._spare <= 0:
            return path
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return ""
        except OSError:
            return path
        self._spare -= 1
        return descriptor

    def release(self, source: int | str) -> None:
        if isinstance(source, int):
            os.close(source)
            self._spare += 1


def is_kernel_folder(path: str) -> bool:
    """False for a copied cgroup tree, whose files can be replaced under an open descriptor."""
    try:
        return os.statvfs(path).f_blocks == 0 and os.stat(f"{path}/cgroup.procs").st_size == 0
    except OSError:
        return False


class Counters:
    def __init__(self, place: Place, descriptors: Descriptors | None) -> None:
        """Without `descriptors`, each file is opened anew in every round."""
        self._place = place
        self._descriptors = descriptors
        folders = place.folders
        if place.version == 2:
            self._paths = [f"{place.main}/{name}" for name in _V2_FILES]
        else:
            self._paths = [f"{folders[key]}/{name}" if key in folders else "" for key, name in _V1_FILES]
        # For each file, its descriptor, or its path, or "" while it is known to be missing.
        self._sources: list[int | str] = list(self._paths)

    def open_missing(self) -> None:
        """Looks again for what was not there: Slurm makes a cgroup in one hierarchy after another."""
        if self._descriptors is None:
            return
        for index, path in enumerate(self._paths):
            if path and not isinstance(self._sources[index], int):
                self._sources[index] = self._descriptors.keep(path)

    def close(self) -> None:
        if self._descriptors is not None:
            for source in self._sources:
                self._descriptors.release(source)
        self._sources = list(self._paths)

    def usage(self, traffic: Traffic, frozen: int | None) -> Usage:
        """`traffic` stands in where the cgroup counts no I/O."""
        texts = [self._read(index) for index in range(len(self._sources)) if index != _STATE]
        if self._place.version == 2:
            cpu, memory, peak, io, pressure = texts
            cpu_ms = _milli(_field(cpu, b"usage_usec "))
            user_ms, system_ms = _milli(_field(cpu, b"user_usec ")), _milli(_field(cpu, b"system_usec "))
            io_wait_ms = _milli(_number(pressure.partition(b"\n")[0].partition(b"total=")[2]))
            names = _V2_MEMORY
            if io:
                traffic = _of_all_devices(io, b"rbytes="), _of_all_devices(io, b"wbytes=")
        else:
            cpu, split, memory, peak = texts
            cpu_ms, io_wait_ms = _milli(_milli(_number(cpu))), None
            user_ms, system_ms = _ticks_as_ms(_field(split, b"user ")), _ticks_as_ms(_field(split, b"system "))
            totals = memory.find(b"total_")
            memory, names = (memory[totals:], _V1_TOTALS) if totals >= 0 else (memory, _V1_MEMORY)
        # The kernel counts shared memory within the page cache, and major faults within all faults.
        resident, shared, cache, faults, major_faults = [_field(memory, name) for name in names]
        return Usage(
            cpu_ms=cpu_ms,
            user_ms=user_ms,
            system_ms=system_ms,
            io_wait_ms=io_wait_ms,
            resident_bytes=resident,
            shared_bytes=shared,
            cache_bytes=max(0, cache - shared) if cache and shared else cache,
            peak_bytes=_number(peak),
            read_bytes=traffic[0],
            write_bytes=traffic[1],
            minor_faults=max(0, faults - major_faults) if faults and major_faults else faults,
            major_faults=major_faults,
            frozen=frozen,
        )

    def cpu_ms(self) -> int | None:
        text = self._read(_CPU)
        return _milli(_field(text, b"usage_usec ") if self._place.version == 2 else _milli(_number(text)))

    def frozen(self) -> int | None:
        state = self._read(_STATE)
        if self._place.version == 2:
            return _field(state, b"frozen ")
        return int(not state.startswith(b"THAWED")) if state else None

    def cpus(self) -> int | None:
        """None where the cgroup is not confined to CPUs of its own."""
        folder = self._folder("cpuset")
        if folder is None:
            return None
        if cpus := count_cpus(read_bytes(f"{folder}/cpuset.cpus")):
            return cpus
        effective = read_bytes(f"{folder}/cpuset.cpus.effective")
        return None if effective == read_bytes(f"{folder}/../cpuset.cpus.effective") else count_cpus(effective)

    def memory_limit_bytes(self) -> int | None:
        name = "memory.max" if self._place.version == 2 else "memory.limit_in_bytes"
        folder = self._folder("memory")
        limit = _number(read_bytes(f"{folder}/{name}") or b"") if folder else None
        return limit if limit and limit < _NO_LIMIT_BYTES else None

    def _folder(self, controller: str) -> str | None:
        return self._place.main if self._place.version == 2 else self._place.folders.get(controller)

    def _read(self, index: int) -> bytes:
        source = self._sources[index]
        if isinstance(source, str):
            return (source and read_bytes(source)) or b""
        try:
            return os.pread(source, _FILE_BYTES, 0)
        except OSError:  # The cgroup was removed, and may have been made again.
            self.close()
            return self._read(index)


def _field(text: bytes, name: bytes) -> int | None:
    """The number on the line that begins with `name`."""
    start = text.find(name)
    while start > 0 and text[start - 1] != 10:  # Only part of a longer name.
        start = text.find(name, start + 1)
    if start < 0:
        return None
    start += len(name)
    end = text.find(b"\n", start)
    try:
        return int(text[start:end] if end > 0 else text[start:])
    except ValueError:
        return None


def _number(text: bytes) -> int | None:
    try:
        return int(text) if text else None
    except ValueError:
        return None


def _milli(micro: int | None) -> int | None:
    return None if micro is None else micro // 1000


def _ticks_as_ms(ticks: int | None) -> int | None:
    return None if ticks is None else ticks * 1000 // TICKS_PER_S


def _of_all_devices(io_stat: bytes, key: bytes) -> int:
    return sum(_number(word[len(key) :]) or 0 for word in io_stat.split() if word.startswith(key))
