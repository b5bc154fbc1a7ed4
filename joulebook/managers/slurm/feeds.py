"""What following Slurm comes to, whether its commands or slurmrestd are asked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.core.chunks import chunks
from joulebook.core.jobs import UNFINISHED_STATES, Job, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.units import MIB
from joulebook.core.waits import Wait
from joulebook.managers.feeds import kept_comment, kept_wait, warn_of_unread
from joulebook.managers.slurm import values
from joulebook.managers.slurm.limits import limit_name

ENDING_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("REQUEUED", "RESIZING", "TIMEOUT"),
)
# The AdminComment of a job that job_submit.lua has held. Its owner cannot set one.
MARK = "joulebook=held"
_STILL_RUNNING = frozenset({"RESIZING", "SIGNALING", "STOPPED"})
_STILL_WAITING = frozenset({"REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"})
# The reasons for which a job would start as soon as there was room. Any other is a hold, a limit or a dependency.
_FOR_ROOM = ("None", "Resources", "Priority", "Licenses", "Prolog", "Cleaning", "Nodes required", "Nodes_required")


class SlurmFeed(ABC):
    ids_at_a_time: int

    def ended(self, since_s: float, until_s: float) -> list[Job]:
        # A period shows only the rows within it, and an id shows those from before a resize or a requeue too.
        found = self._by_raw_ids(self._raw_ids_ended(math.floor(since_s), math.ceil(until_s)))
        return [job for job in found if job.end_s is None or job.end_s >= math.floor(since_s)]

    def records(self, jobs: Sequence[Job]) -> list[Job]:
        return self._by_raw_ids(job.raw_id or job.id for job in jobs)

    def is_placeholder(self, job: Job) -> bool:
        return "_[" in job.id

    def _by_raw_ids(self, raw_ids: Iterable[str]) -> list[Job]:
        ids = sorted({raw_id for raw_id in raw_ids if values.JOB_ID.fullmatch(raw_id) and "[" not in raw_id})
        jobs: list[Job] = []
        for some in chunks(ids, self.ids_at_a_time):
            listing = self._listing(some)
            warn_of_unread("a row of Slurm's accounting", (row.reason for row in listing.skipped))
            jobs += listing.jobs
        return jobs

    @abstractmethod
    def _raw_ids_ended(self, since_s: int, until_s: int) -> Iterable[str]: ...

    @abstractmethod
    def _listing(self, raw_ids: Sequence[str]) -> Listing: ...


class Pending(NamedTuple):
    """What the controller says of a job's wait."""

    reason: str | None
    deferred_until_s: float | None
    dependency: str | None
    licences: str | None
    reservation: str | None
    qos: str | None
    admin_comment: str | None


def waiting_job(job: Job, comment: str | None, pending: Pending, *, exclusive: bool) -> Job:
    """Adds what matters only while a job is pending."""
    if job.state != "PENDING":
        return job
    return replace(
        job,
        comment=kept_comment(comment),
        blocked=pending.deferred_until_s is not None or not (pending.reason or "None").startswith(_FOR_ROOM),
        wait=_wait(job, pending),
        exclusive=exclusive or None,
    )


def _wait(job: Job, pending: Pending) -> Wait:
    code = pending.reason or "None"
    if code == "BeginTime" or (code == "None" and pending.deferred_until_s):
        return kept_wait("BeginTime", until_s=pending.deferred_until_s)
    if (limit := limit_name(code)) and limit.of_qos:
        return kept_wait(code, pending.qos)
    about = {"Dependency": pending.dependency, "Licenses": pending.licences, "Reservation": pending.reservation}
    ours = code == "JobHeldUser" and pending.admin_comment == MARK and not job.attempt
    return kept_wait(code, about.get(code.removesuffix("NeverSatisfied")), ours=ours)


def queued_job(job: Job, tres: str) -> Job:
    """Puts the controller's view of a job in accounting's terms."""
    state = "RUNNING" if job.state in _STILL_RUNNING else "PENDING" if job.state in _STILL_WAITING else job.state
    if state in ("COMPLETING", "STAGE_OUT"):
        state = "COMPLETED"  # Only accounting's word on an end is stored.
    held = values.resources(tres) or values.Resources()
    array_id, is_task, _ = job.id.partition("_")
    job = replace(
        job,
        state=state,
        array_id=array_id if is_task else None,
        nodes=held.nodes,
        cpus=held.cpus,
        memory_bytes=held.memory_bytes,
        gpus=held.gpus,
        gpu_type=held.gpu_type,
    )
    if state in UNFINISHED_STATES and state not in ("RUNNING", "SUSPENDED"):
        # Its start is only a forecast, and is set anew once its nodes have booted.
        return replace(job, start_s=None, elapsed_s=0, suspended_s=0, node_list=None)
    return job


def node_info(name: str, cpus: int, sockets: int, cores_per_socket: int, memory_mb: int, gres: str) -> NodeInfo:
    cores = min(sockets * cores_per_socket, cpus) or None
    gpus = values.generic_resources(gres) or values.Resources(gpus=0)
    return NodeInfo(
        name,
        cores=cores,
        # Not Slurm's count of threads: a site can have Slurm hand out whole cores as its CPUs.
        threads_per_core=max(cpus // cores, 1) if cores else None,
        sockets=sockets or None,
        memory_bytes=memory_mb * MIB if memory_mb > 1 else None,  # 1 is what Slurm has when it was not told.
        gpus=math.ceil(round(gpus.gpus or 0, 6)),
        gpu_type=gpus.gpu_type,
    )
