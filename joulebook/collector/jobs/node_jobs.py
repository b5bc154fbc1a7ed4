"""The jobs on this node: from cgroups where those count CPU time, else from the processes."""

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from joulebook.collector.jobs.cgroup_jobs import CgroupJobs, find_tops
from joulebook.collector.jobs.cgroups import cgroup_root, subfolders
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


class Layout(Struct, frozen=True, kw_only=True):
    """For `doctor`."""

    found: bool
    description: str  # what was found, or why nothing was
    remedy: str | None = None


def job_layout(settings: Settings) -> Layout:
    """Which cgroup layout this node has, or why it has none and what to do."""
    root, managers = cgroup_root(settings.path(settings.collector.sys_root)), conventions(settings)
    manager, tops = find_tops(managers)
    if not tops:
        walk = "Jobs are found by walking /proc, which costs more and misses short-lived processes that are orphaned"
        walk = walk if manager.founder else "No job can be seen"
        if not subfolders(str(root)):
            remedy = "Mount the cgroup file system, or name the host's /sys with --sys-root."
            return Layout(found=False, description=f"There are no cgroups in {root}. {walk}.", remedy=remedy)
        who = f"{manager.title} has no" if len(managers) == 1 else "No workload manager has a"
        remedy = f"{manager.remedy} The cgroups may appear only with the first job."
        return Layout(found=False, description=f"{who} cgroup in {root}. {walk}.", remedy=remedy)
    versions = " and ".join(sorted({f"v{top.version}" for top in tops}))
    host = " on a hybrid host" if (root / "unified").is_dir() else ""
    jobs = len({folder.name for top in tops for folder in manager.job_folders(top)})
    where = ", ".join(top.main for top in tops)
    description = (
        f"{manager.title} has cgroups, {versions}{host}, in {where}: {jobs} job{'' if jobs == 1 else 's'} now."
    )
    if closed := [top.main for top in tops if not os.access(top.main, os.R_OK | os.X_OK)]:
        return Layout(found=False, description=f"{closed[0]} cannot be read.", remedy="Run the collector as root.")
    if not all(top.counts_cpu for top in tops):
        description += " They count no CPU time, so that comes from /proc."
        return Layout(found=True, description=description, remedy=manager.remedy)
    return Layout(found=True, description=description)


def _completed(job: JobReading, walked: JobReading) -> JobReading:
    """What a job's cgroups know, with the rest from its processes."""
    steps = {step.id: step for step in walked.steps}
    for step in job.steps:
        steps[step.id] = replace(step, usage=_filled(step.usage, steps.get(step.id, step).usage))
    usage, cpus = _filled(job.usage, walked.usage), job.cpus or walked.cpus
    return replace(job, usage=usage, cpus=cpus, steps=(*steps.values(),), parts=walked.parts)


def _filled(usage: Usage, fallback: Usage) -> Usage:
    return replace(fallback, **{name: value for name, value in asdict(usage).items() if value is not None})
