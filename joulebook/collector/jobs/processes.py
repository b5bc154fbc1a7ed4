"""What is learnt from a job's processes. No environment and no command line is kept."""

import os
import pwd
import re
from collections.abc import Collection, Iterable
from functools import lru_cache, partial

from joulebook.collector.jobs.cgroups import Descriptors, Traffic
from joulebook.collector.jobs.gpus import Claims, claims_in
from joulebook.collector.jobs.hyperqueue import TASK_MARK, WORKER_PROGRAM
from joulebook.collector.machine import read_bytes
from joulebook.core.samples import merged_programs
from joulebook.core.text import printable

STEP_DAEMON = "slurmstepd"

_UID = re.compile(rb"^Uid:\s+(\d+)", re.MULTILINE)
_READ_BYTES = re.compile(rb"\nread_bytes: (\d+)")
_WRITTEN_BYTES = re.compile(rb"\nwrite_bytes: (\d+)")
_ENVIRONMENT_BYTES = 2**20
_ENVIRONMENTS_PER_STEP = 8
# A process can turn into another program at any time, so each survey asks a few old ones again.
_NAMES_RECHECKED = 2


class StepProcesses:
    """Follows the processes of one step from survey to survey."""

    def __init__(self, proc_root: str, descriptors: Descriptors | None = None, *, is_extern: bool = False) -> None:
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
                if environment := read_bytes(f"{self._proc_root}/{pid}/environ", _ENVIRONMENT_BYTES):
                    environment = b"\0" + environment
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
        text = b"\n".join([b"", *texts])
        if counts := _READ_BYTES.findall(text):
            read, written = sum(map(int, counts)), sum(map(int, _WRITTEN_BYTES.findall(text)))
            self.traffic = max(read, self.traffic[0] or 0), max(written, self.traffic[1] or 0)

    def close(self) -> None:
        while self._descriptors and self._io_files:
            self._descriptors.release(self._io_files.popitem()[1])


def added_traffic(parts: Iterable[Traffic]) -> Traffic:
    known = [part for part in parts if part[0] is not None]
    return (sum(part[0] or 0 for part in known), sum(part[1] or 0 for part in known)) if known else (None, None)


def read_uid(proc_root: str, pid: int) -> int | None:
    """The real user, which a set-uid program does not change."""
    if found := _UID.search(read_bytes(f"{proc_root}/{pid}/status", 1024) or b""):
        return int(found[1])
    try:
        return os.stat(f"{proc_root}/{pid}").st_uid
    except OSError:
        return None


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)


def read_name(proc_root: str, pid: int) -> str:
    name = read_bytes(f"{proc_root}/{pid}/comm", 64)
    if name is None:
        name = (read_bytes(f"{proc_root}/{pid}/stat", 96) or b"").partition(b"(")[2].rpartition(b")")[0]
    return printable(name.removesuffix(b"\n").decode(errors="replace"))


def _variable(environment: bytes, name: str) -> str:
    return environment.partition(b"\0%b=" % name.encode())[2].partition(b"\0")[0].decode("ascii", "replace")
