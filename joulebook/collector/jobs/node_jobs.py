"""The jobs on this node: from cgroups where those count CPU time, else from the processes."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from joulebook.collector.jobs.cgroup_jobs import CgroupJobs, Layout, describe_layout
from joulebook.collector.jobs.conventions import conventions
from joulebook.collector.jobs.process_jobs import ProcessJobs
from joulebook.collector.sensors.protocol import GpuDevice
from joulebook.core.samples import JobReading, Usage
from joulebook.core.settings import Settings


class NodeJobs:
    """The JobSource of `collect`."""

    def __init__(self, settings: Settings, only_job: str | None = None) -> None:
        managers, proc_root = conventions(settings), settings.path(settings.collector.proc_root)
        self._cgroups = CgroupJobs(managers, proc_root, only_job)
        self._processes = ProcessJobs(managers, proc_root, only_job)

    def read(self, gpus: Sequence[GpuDevice]) -> tuple[JobReading, ...]:
        from_cgroups = self._cgroups.read(gpus)
        if self._cgroups.counts_cpu:
            return tuple(from_cgroups)
        jobs = {job.id: job for job in self._processes.read(gpus)}
        for job in from_cgroups:
            jobs[job.id] = _completed(job, jobs[job.id]) if job.id in jobs else job
        return tuple(jobs.values())

    def close(self) -> None:
        self._cgroups.close()


def job_layout(settings: Settings) -> Layout:
    """Which cgroup layout this node has, or why it has none and what to do."""
    return describe_layout(settings.path(settings.collector.sys_root), conventions(settings))


def _completed(job: JobReading, walked: JobReading) -> JobReading:
    """What a job's cgroups know, with the rest from its processes."""
    steps = {step.id: step for step in walked.steps}
    for step in job.steps:
        steps[step.id] = replace(step, usage=_filled(step.usage, steps.get(step.id, step).usage))
    usage, cpus = _filled(job.usage, walked.usage), job.cpus or walked.cpus
    return replace(job, usage=usage, cpus=cpus, steps=(*steps.values(),), parts=walked.parts)


def _filled(usage: Usage, fallback: Usage) -> Usage:
    return replace(fallback, **{name: value for name, value in asdict(usage).items() if value is not None})
