"""Tells a GPU that was idle from one that the manager cannot read, for which it records the same 0."""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from joulebook.core.jobs import Job


def gpu_kind(job: Job) -> str:
    """Where a job's cards have no type, only the same nodes are sure to have the same cards."""
    return f"{job.cluster or ''}/{job.gpu_type or job.node_list or job.id}"


def readable_gpus(jobs: Iterable[Job]) -> set[str]:
    """The kinds for which the manager's record of one of these jobs is above 0."""
    return {gpu_kind(job) for job in jobs if job.gpu_utilization}


def reads_zero(job: Job) -> bool:
    return job.gpu_utilization == 0 and job.usage is None


def with_gpu_reading(job: Job, readable: Container[str]) -> Job:
    if not reads_zero(job):
        return job
    return replace(job, idle_gpus=True) if gpu_kind(job) in readable else replace(job, gpu_utilization=None)
