"""What ran inside an allocation: the jobs and tasks of a manager within it."""

from typing import Literal

from msgspec import Struct

HYPERQUEUE = "hyperqueue"

# The names of a job's parts in samples, beside "hq3" for HyperQueue's job 3 and "hq3/17" for one of its tasks.
HQ_JOB_PREFIX = "hq"
TASK_SEPARATOR = "/"
WORKERS = "workers"  # In a sample, the time for which one was alive. In the books, what they held with no task on it.
UNNAMED_TASKS = "unnamed"  # tasks that no sample saw, or whose job came past the limit on names

PartKind = Literal["job", "task", "others", "unnamed", "idle", "rest"]


class PartUse(Struct, frozen=True, gc=False, array_like=True):
    """What a part held and used, and its share of its job's charge. A task has no charge, since its job's covers it."""

    id: str
    is_listed: bool = False  # a job that the manager lists, under this id
    cpu_ms: int = 0
    held_cpu_ms: int = 0
    held_gpu_ms: int = 0
    tasks: int = 0
    for_holding_mj: int = 0
    for_use_mj: int = 0
    gpu_mj: int = 0

    @property
    def is_task(self) -> bool:
        return not self.is_listed and TASK_SEPARATOR in self.id

    @property
    def energy_mj(self) -> int:
        return self.for_holding_mj + self.for_use_mj + self.gpu_mj


class Part(Struct, frozen=True, gc=False, kw_only=True):
    kind: PartKind
    id: str | None = None  # of a job or a task
    name: str | None = None
    user: str | None = None
    state: str | None = None
    tasks: int | None = None  # from samples, those that were seen
    held_cpu_s: float | None = None
    cpu_time_s: float | None = None
    energy_j: float | None = None
    wasted_energy_j: float | None = None
    parts: tuple["Part", ...] = ()  # its largest tasks, or the jobs within it. They add up to no more than it.


class Breakdown(Struct, frozen=True, gc=False):
    """One inner manager's view of an allocation. Its parts add up to the allocation's energy."""

    manager: str
    source: Literal["samples", "listing"]
    parts: tuple[Part, ...]  # the jobs, with the most energy first, and then what is no job's
