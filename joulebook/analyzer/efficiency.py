"""How much of what it held a job used, and what the rest wasted. A value that cannot be true is unknown."""

from joulebook.analyzer.node_model import NodeModel
from joulebook.core.jobs import Job
from joulebook.core.steps import MAX_UNSEEN_SHARE

# Elapsed is cut to whole seconds, and processes outlive it a little.
_CPU_TOLERANCE = 1.05
_ELAPSED_TOLERANCE_S = 2
# Pages that tasks share are counted once for each task.
_MEMORY_TOLERANCE = 1.25


def waste_of(baseline: float, used_share: float | None) -> float | None:
    """The baseline paid for what was held and not used, in the baseline's unit. It is unknown where use is.

    `used_share` is of all that the baseline was paid for, which for an exclusive job is more than it asked for.
    """
    return None if used_share is None else baseline * (1 - used_share) if used_share < 1 else 0.0


def allocated_cpu_s(job: Job) -> float | None:
    """In the manager's CPUs."""
    if job.state == "PENDING":
        return 0.0
    total_s = 0.0
    for period in job.periods or (job,):
        if period.elapsed_s is None or (period.elapsed_s and period.cpus is None):
            return None
        total_s += period.elapsed_s * (period.cpus or 0)
    return total_s


def allocated_gpu_s(job: Job) -> float | None:
    if job.gpus is None:
        return None
    return sum((period.gpus or 0) * (period.elapsed_s or 0) for period in job.periods or (job,))


def cpu_time_is_impossible(job: Job, allocated_s: float) -> bool:
    return not 0 <= (job.cpu_time_s or 0) <= allocated_s * _CPU_TOLERANCE + (job.cpus or 0) * _ELAPSED_TOLERANCE_S


def cpu_efficiency(job: Job, threads_per_core: int) -> float | None:
    """The share of its cores' time that was used. One busy thread makes its core busy."""
    return used_cpu_share(job, allocated_cpu_s(job), threads_per_core)


def used_cpu_share(job: Job, allocated_s: float | None, threads_per_core: int) -> float | None:
    """The same, where `allocated_cpu_s` is at hand."""
    least, most = cpu_share_bounds(job, allocated_s, threads_per_core)
    return least if most - least <= MAX_UNSEEN_SHARE and not job.unseen_nodes else None


def cpu_share_bounds(job: Job, allocated_s: float | None, threads_per_core: int) -> tuple[float, float]:
    """The least and the most of its cores' time that it can have used."""
    if job.cpu_time_s is None or not allocated_s:
        return 0.0, 1.0
    least = job.cpu_time_s * threads_per_core / allocated_s
    if not 0.0 <= least < 1.0:
        return 0.0 if cpu_time_is_impossible(job, allocated_s) else 1.0, 1.0
    return least, min(least + job.unseen_cpu_s * threads_per_core / allocated_s, 1.0) if job.unseen_cpu_s else least


def job_threads_per_core(job: Job, model: NodeModel) -> int:
    """Where nobody has said, a job that was given twice the CPUs it asked for got both threads of each core.

    Unless that is just what its nodes have, since it may have been given them whole.
    """
    request = job.request
    if request and not model.threads_known and not request.exclusive and 2 * (request.cpus or 0) == job.cpus:
        return model.threads_per_core if model.size_known and job.cpus == model.cores * (job.nodes or 1) else 2
    return model.threads_per_core


def cores_blocked(needed_bytes: float, model: NodeModel, node_held_bytes: float) -> float:
    """The cores whose share of a node this much memory takes. A node is no smaller than what a job held of it."""
    return model.cores * needed_bytes / max(model.memory_bytes, node_held_bytes, 1)


def memory_efficiency(job: Job) -> float | None:
    held_bytes = max(period.memory_bytes or 0 for period in job.periods) if job.periods else job.memory_bytes
    if job.peak_memory_bytes is None or not held_bytes:
        return None
    ratio = job.peak_memory_bytes / held_bytes
    return ratio if 0 <= ratio < 1 else 1.0 if 1 <= ratio <= _MEMORY_TOLERANCE else None


def gpu_efficiency(job: Job) -> float | None:
    utilization = job.gpu_utilization
    return utilization if utilization is not None and 0 <= utilization <= 1 else None
