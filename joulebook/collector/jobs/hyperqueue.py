"""Follows HyperQueue's workers and tasks among one job's processes.

A task is a child of a worker that leads its own session. Its environment holds a key to the server, so only the
numbers in a few named variables are taken from it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from joulebook.collector.jobs.process_stat import ProcessStat, read_environment, read_stat
from joulebook.collector.machine import read_bytes
from joulebook.core.parts import HQ_JOB_PREFIX, TASK_SEPARATOR, UNNAMED_TASKS, WORKERS
from joulebook.core.samples import PartReading

WORKER_PROGRAM = "hq"
TASK_MARK = b"\0HQ_TASK_ID="

# These bound a sample and a block, however many tasks there are.
MAX_NAMED_JOBS = 200
TASKS_PER_AGE = 100
# How old a task has to be to get a name. Each hundred needs more, so that short ones leave room for long ones.
NAMING_AGES_MS = (0, 10_000, 60_000, 600_000, 3_600_000)

# Between its fork and its exec a task has the worker's environment, so a young process is asked again.
_STARTING_MS = 60_000
_IDS = re.compile(rb"\0HQ_(JOB_ID|TASK_ID)=([0-9]{1,10})(?=\0)")
_REQUESTS = re.compile(rb"\0HQ_RESOURCE_REQUEST_(cpus|gpus_nvidia|gpus_amd)=([0-9]{1,5}(?:\.[0-9]{1,4})?) ")
_GRANTED = re.compile(rb"\0HQ_RESOURCE_VALUES_(cpus|gpus_nvidia|gpus_amd)=([^\0]+)")
# A job that was submitted from within a task inherits its variables.
_STARTERS = ("slurmstepd", "flux-shell")


class _Amounts(Struct, gc=False):
    cpu_ms: float = 0
    held_cpu_ms: float = 0
    held_gpu_ms: float = 0
    tasks: int = 0

    def add(self, other: "_Amounts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class _Task(Struct, gc=False):
    job: str
    number: str
    cpus: float
    gpus: float
    started_ms: int
    unreported: _Amounts
    cpu_ms: int = 0
    is_named: bool = False

    def holding(self, length_ms: float) -> _Amounts:
        return _Amounts(0, self.cpus * length_ms, self.gpus * length_ms)


class _Worker(Struct, gc=False):
    looked_ms: int
    children_ms: int
    tasks: dict[tuple[int, int], _Task]
    owed_ms: int = 0  # counted for tasks that have ended, and not yet among its children's time


def uptime_ms(proc_root: str) -> int:
    """On the clock of the processes' start times."""
    found = re.match(rb"[0-9]{1,12}\.[0-9]+", read_bytes(f"{proc_root}/uptime", 64) or b"")
    return round(float(found[0]) * 1000) if found else 0


class HyperQueueTasks:
    def __init__(self, proc_root: str, since_ms: int) -> None:
        """What was used before the uptime `since_ms` is left out, since an earlier collector may have reported it."""
        self._proc_root = proc_root
        self._since_ms = since_ms
        self._workers: dict[tuple[int, int], _Worker] = {}
        self._others: set[tuple[int, int]] = set()
        self._named_jobs: set[str] = set()
        self._named_tasks = 0
        self._alive_until_ms = since_ms
        self._amounts: dict[str, _Amounts] = defaultdict(_Amounts)

    def __bool__(self) -> bool:
        return bool(self._workers)

    def read(self, pids: Iterable[int]) -> tuple[PartReading, ...]:
        """What each part has held and used since the last call."""
        now_ms = uptime_ms(self._proc_root)
        # Parents mostly come first, so a task that ends meanwhile is not counted in its worker too.
        processes = {pid: found for pid in sorted(pids) if (found := read_stat(self._proc_root, pid))}
        children: dict[int, list[ProcessStat]] = defaultdict(list)
        for process in processes.values():
            children[process.parent].append(process)
        before, self._workers = self._workers, {}
        others, self._others = self._others, set()
        pending = [process for process in processes.values() if process.parent not in processes]
        alive_ms = []
        while pending:
            process = pending.pop()
            known = before.pop(process.key, None)
            running = {}
            for child in children.get(process.pid, ()):
                task = known.tasks.get(child.key) if known else None
                if task is None and child.leads_session and not process.name.startswith(_STARTERS):
                    task = self._new_task(child, others, now_ms)
                if task is None:
                    pending.append(child)
                else:
                    running[child.key] = task, _tree_cpu_ms(child, children)
            if known or running or self._is_idle_worker(process):
                worker = self._workers[process.key] = known or self._new_worker(process, running, now_ms)
                alive_ms.append((worker.looked_ms, now_ms))
                self._follow(worker, process.children_ms, running, now_ms)
        for worker in before.values():  # On average, it ended halfway.
            alive_ms.append((worker.looked_ms, (worker.looked_ms + now_ms) // 2))
            self._follow(worker, worker.children_ms, {}, now_ms)
        if alive_ms:
            first_ms, last_ms = max(min(alive_ms)[0], self._alive_until_ms), max(end for _, end in alive_ms)
            self._amounts[WORKERS].held_cpu_ms, self._alive_until_ms = max(last_ms - first_ms, 0), last_ms
        amounts, self._amounts = self._amounts, defaultdict(_Amounts)
        return tuple(
            PartReading(name, round(own.cpu_ms), round(own.held_cpu_ms), round(own.held_gpu_ms) or None, own.tasks)
            for name, own in amounts.items()
        )

    def _new_task(self, process: ProcessStat, others: set[tuple[int, int]], now_ms: int) -> _Task | None:
        environment = b"" if process.key in others else read_environment(self._proc_root, process.pid)
        ids = dict(_IDS.findall(environment))
        if len(ids) < 2:
            if now_ms - process.started_ms > _STARTING_MS:
                self._others.add(process.key)
            return None
        # A request for "all" has no number, and one for a fraction is granted a whole device's name.
        sizes = {name: names.count(b",") + 1.0 for name, names in _GRANTED.findall(environment)}
        sizes |= {name: float(amount) for name, amount in _REQUESTS.findall(environment)}
        job = HQ_JOB_PREFIX + ids[b"JOB_ID"].decode()
        if len(self._named_jobs) < MAX_NAMED_JOBS:
            self._named_jobs.add(job)
        cpus = sizes.pop(b"cpus", 0) or 1
        job = job if job in self._named_jobs else UNNAMED_TASKS
        return _Task(job, ids[b"TASK_ID"].decode(), cpus, sum(sizes.values()), process.started_ms, _Amounts())

    def _is_idle_worker(self, process: ProcessStat) -> bool:
        return process.name == WORKER_PROGRAM and b"\0worker\0start\0" in (
            read_bytes(f"{self._proc_root}/{process.pid}/cmdline", 4096) or b""
        )

    def _new_worker(
        self, process: ProcessStat, running: dict[tuple[int, int], tuple[_Task, int]], now_ms: int
    ) -> _Worker:
        if process.started_ms >= self._since_ms:
            return _Worker(process.started_ms, 0, {})
        for task, cpu_ms in running.values():
            task.cpu_ms = cpu_ms
        return _Worker(now_ms, process.children_ms, {key: task for key, (task, _) in running.items()})

    def _follow(
        self, worker: _Worker, children_ms: int, running: dict[tuple[int, int], tuple[_Task, int]], now_ms: int
    ) -> None:
        ended = [task for key, task in worker.tasks.items() if key not in running]
        started = [task for key, (task, _) in running.items() if key not in worker.tasks]
        for key, (task, cpu_ms) in running.items():
            amounts = task.holding(max(now_ms - max(task.started_ms, worker.looked_ms), 0))
            amounts.cpu_ms, amounts.tasks = max(cpu_ms - task.cpu_ms, 0), int(key not in worker.tasks)
            task.cpu_ms = max(cpu_ms, task.cpu_ms)
            self._amounts[task.job].add(amounts)
            self._report(task, amounts, now_ms)
        counted_ms = sum(task.cpu_ms for task in ended)
        unseen_ms = children_ms - worker.children_ms - counted_ms - worker.owed_ms
        self._share_unseen(max(unseen_ms, 0), ended, started, worker.looked_ms, now_ms)
        worker.looked_ms, worker.children_ms = now_ms, children_ms
        worker.owed_ms = min(max(-unseen_ms, 0), counted_ms)
        worker.tasks = {key: task for key, (task, _) in running.items()}

    def _report(self, task: _Task, amounts: _Amounts, now_ms: int) -> None:
        task.unreported.add(amounts)
        if not task.is_named and task.job != UNNAMED_TASKS:
            ages_ms = NAMING_AGES_MS[self._named_tasks // TASKS_PER_AGE :]
            task.is_named = bool(ages_ms) and now_ms - task.started_ms >= ages_ms[0]
            self._named_tasks += task.is_named
        if task.is_named:
            self._amounts[task.job + TASK_SEPARATOR + task.number].add(task.unreported)
            task.unreported = _Amounts()

    def _share_unseen(self, cpu_ms: int, ended: list[_Task], started: list[_Task], last_ms: int, now_ms: int) -> None:
        """The time of the worker's children holds what no look saw. The tasks that came or went stand for it."""
        if not ended and not started:
            if cpu_ms:
                self._amounts[UNNAMED_TASKS].add(_Amounts(cpu_ms, cpu_ms))
            return
        # A CPU that had a task at both looks is taken to have had one throughout, and else for half the time.
        freed, taken = sum(task.cpus for task in ended), sum(task.cpus for task in started)
        until_started_ms = sum(task.cpus * max(task.started_ms - last_ms, 0) for task in started)
        held_ms = until_started_ms * min(freed / (taken or 1), 1) + max(freed - taken, 0) * (now_ms - last_ms) / 2
        # New tasks stand in only for more than the ended ones could have used.
        witnesses = ended if ended and cpu_ms <= freed * (now_ms - last_ms) else ended + started
        cpus = sum(task.cpus for task in witnesses)
        for task in witnesses:
            amounts = task.holding(max(held_ms, cpu_ms) / cpus)
            amounts.cpu_ms = cpu_ms * task.cpus / cpus
            self._amounts[task.job].add(amounts)


def _tree_cpu_ms(root: ProcessStat, children: dict[int, list[ProcessStat]]) -> int:
    tree = [root]
    for process in tree:  # It grows as it is gone through.
        tree += children.get(process.pid, ())
    return round(sum(process.counts.cpu_ms for process in tree))
