"""The demo's workloads, and a stand-in for a manager that runs them one after another."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from joulebook.collector.run.allocation import Allocation, find_allocation, usable_cpus
from joulebook.collector.run.tree import CommandTree
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.jobs import Job
from joulebook.core.samples import JobReading

RUN_S = 4
_SPIN = f"import time\nend = time.monotonic() + {RUN_S}\nwhile time.monotonic() < end: pass"
_SLEEP = f"import time; time.sleep({RUN_S})"


class Workload(NamedTuple):
    name: str
    cpus: int
    code: str


class _Running(NamedTuple):
    allocation: Allocation
    name: str
    pid: int
    tree: CommandTree
    start_s: float


def workloads() -> list[Workload]:
    several = min(usable_cpus(), 8)
    return [Workload("busy", 1, _SPIN), Workload("sleeping", 1, _SLEEP), Workload("serial", several, _SPIN)]


class Queue:
    """A JobSource. Each reading starts the next workload, if the last has ended."""

    def __init__(self, waiting: Sequence[Workload], watcher_pid: int) -> None:
        self.ended: list[Job] = []
        self._waiting = list(waiting)
        self._watcher_pid = watcher_pid
        self._running: _Running | None = None

    @property
    def is_done(self) -> bool:
        return not self._waiting and self._running is None

    def read(self, gpus: Sequence[GpuDevice]) -> tuple[JobReading, ...]:
        if self.is_done:
            return ()
        running = self._running = self._running or self._start(self._waiting.pop(0))
        status = dict(running.tree.reap()).get(running.pid)
        readings = running.tree.read(gpus)
        if status is not None and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            self._running = None
            self.ended.append(_record(running, status))
        return readings

    def close(self) -> None:
        if self._running is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._running.pid, signal.SIGKILL)
                os.waitpid(self._running.pid, 0)

    def _start(self, workload: Workload) -> _Running:
        allocation = find_allocation({}, workload.cpus, len(self.ended) + 1)
        tree = CommandTree(0, allocation, lambda: self._watcher_pid)
        start_s = time.time()
        pid = os.posix_spawn(sys.executable, [sys.executable, "-I", "-c", workload.code], os.environ)
        tree.has_started = True
        return _Running(allocation, workload.name, pid, tree, start_s)


def _record(running: _Running, status: int) -> Job:
    """What a manager would list. It holds no use, so the report's figures can only come from the samples."""
    allocation, end_s = running.allocation, time.time()
    return Job(
        id=allocation.id,
        manager=allocation.manager,
        user=allocation.user,
        name=running.name,
        state="FAILED" if status else "COMPLETED",
        submit_s=running.start_s,
        start_s=running.start_s,
        end_s=end_s,
        elapsed_s=end_s - running.start_s,
        nodes=1,
        cpus=allocation.cpus,
    )
