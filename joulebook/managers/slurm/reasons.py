"""Slurm's reasons for a pending job in plain words, with whether waiting helps and what to type."""

import re
import shlex
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.core.jobs import Job
from joulebook.core.waits import Wait, WaitKind, WaitReason
from joulebook.core.zones import utc_moment
from joulebook.managers.slurm.limit_reasons import address, of_limit, of_partition_nodes, of_partition_time
from joulebook.managers.slurm.limits import limit_name


class _Words(NamedTuple):
    """Templates for str.format."""

    waiting_helps: bool | None
    text: str
    remedy: str = "Nothing."
    command: str | None = None
    kind: WaitKind = "other"


_FORECAST = ("Nothing. A shorter or smaller job can start sooner. For Slurm's forecast:", "squeue --start -j {base}")
_SHOW = "scontrol show job {base}"
_RELEASE = "scontrol release {job}"
_NODES = ("See which nodes are out of service, and which are reserved:", "sinfo -R; scontrol show reservation")
_PARTITION = "scontrol show partition {first_partition}"
_MOVE = "Move it with `scontrol update job={job} Partition=...`, or ask an administrator. For the partition's terms:"
_RESUBMIT = ("Cancel it, and submit it again with a request that fits:", "scancel {job}")

# By a pattern for the start of the reason, since for some Slurm gives a sentence in place of its code.
_REASONS = {
    "None$": _Words(None, "Slurm has not yet looked at it.", "Ask again in a minute.", kind="turn"),
    "Priority$": _Words(True, "Jobs of a higher priority are ahead of it.", *_FORECAST, kind="turn"),
    "Resources$": _Words(True, "It is next in line, and waits for running jobs to free what it needs.", *_FORECAST),
    "Licenses$": _Words(
        True,
        "The licences that it asks for{detail} are in use, or reserved.",
        "Nothing. To see how many are free:",
        "scontrol show licenses",
        "licence",
    ),
    "JobHeldUser$": _Words(
        False, "Its owner, or a coordinator of its account, has held it.", "Release it:", _RELEASE, "hold"
    ),
    "JobHeldAdmin$": _Words(
        False, "An administrator has held it.", "Ask an administrator, who can type:", _RELEASE, "hold"
    ),
    "JobHoldMaxRequeue$|job requeued in |launch fail|user env retrieval|JobLaunchFailure$": _Words(
        False, "It was held when it was requeued, or failed to launch.", "Check its output, and release it:", _RELEASE
    ),
    "BeginTime$": _Words(
        True,
        "Its earliest start has not come. That is set by --begin, or for a short while by a requeue.",
        "Nothing. To have it start as soon as it can:",
        "scontrol update job={job} StartTime=now",
        "start_time",
    ),
    "Dependency$": _Words(
        None,
        "It depends on other jobs{detail}. Waiting helps if they can run, and end as it requires.",
        "Nothing, or drop the dependency with `scontrol update job={job} Dependency=`.",
    ),
    "DependencyNeverSatisfied$": _Words(
        False,
        "It depends on a job that did not end as it requires{detail}.",
        "Cancel it with `scancel {job}`, or have it run regardless:",
        "scontrol update job={job} Dependency=",
    ),
    "JobArrayTaskLimit$": _Words(
        True,
        "As many of the array's tasks are running as its % allows.",
        "Nothing. To lift that limit:",
        "scontrol update job={base} ArrayTaskThrottle=0",
    ),
    "Reservation$": _Words(
        True,
        "Its reservation{detail} has not begun, or is full.",
        "Nothing. For its times:",
        "scontrol show reservation",
    ),
    "Reservation(Deleted|Invalid| .* (was deleted|is invalid|has ended))": _Words(
        False,
        "The reservation that it asked for is gone, or cannot be used.",
        "Cancel it with `scancel {job}`, or have it run without one:",
        "scontrol update job={job} ReservationName= && scontrol release {job}",
    ),
    "ReqNodeNotAvail, Reserved for maintenance": _Words(
        True,
        "With its time limit, it would run into a maintenance.",
        "Nothing. With a lower time limit it may fit in before. For the times:",
        "scontrol show reservation",
    ),
    "ReqNodeNotAvail|Nodes required for job|NodeDown$|Constraints$": _Words(
        None, "Nodes that it needs are down, drained or reserved. Waiting helps if they come back.", *_NODES
    ),
    "PartitionDown$|PartitionInactive$": _Words(
        None, "The partition {partition} starts no jobs. Waiting helps if it is opened again.", _MOVE, _PARTITION
    ),
    "PartitionConfig$|MaxMemPerLimit$": _Words(
        False, "It asks for more CPUs, memory or the like than the partition {partition} gives.", _MOVE, _PARTITION
    ),
    r"AccountNotAllowed$|QOSNotAllowed$|Job's (QOS|account) not |uid \d+ not in group": _Words(
        False, "Its user, account or QOS may not use the partition {partition}, or that QOS.", _MOVE, _PARTITION
    ),
    "BadConstraints$": _Words(False, "No nodes have the features and the sizes that it asks for.", *_RESUBMIT),
    "DeadLine$": _Words(False, "It can no longer end by its --deadline.", *_RESUBMIT),
    "InvalidAccount$|InvalidQOS$": _Words(
        False,
        "Its account or its QOS does not exist, or is no longer open to its owner.",
        "Name another with `scontrol update job={job} Account=... QOS=...`. This lists yours:",
        "sacctmgr show assoc user={user} format=Account,QOS%40",
    ),
    "QOSUsageThreshold$": _Words(
        None,
        "Its owner's fair share in Slurm is below what its QOS requires. Waiting helps as their use decays.",
        "Nothing, or use another QOS. For the share:",
        "sshare -U",
    ),
    "(Association|QOS)(Job|Resource|Time)Limit$|AccountingPolicy$": _Words(
        None,
        "It has met a limit of its account or its QOS. Waiting helps if running jobs are what takes that up.",
        "Compare its request with the limits:",
        "sacctmgr show qos; sacctmgr show assoc user={user}",
    ),
    "Prolog$|Cleaning$|BurstBufferStageIn$|FedJobLock$|SchedDefer$": _Words(
        True, "Slurm is preparing its start, or clearing up after its last run."
    ),
    "BurstBufferResources$|MpiPortsBusy$|NvidiaImexChannels$|Power(NotAvail|Reserved)$|MaxPoweredUpNodes$": _Words(
        True, "Other jobs hold something that it needs besides nodes, which the code names."
    ),
    "BurstBufferOperation|SystemFailure$|FrontEndDown$": _Words(
        None, "Something in the cluster has failed.", "Show an administrator what this prints:", _SHOW
    ),
}
_UNKNOWN = _Words(None, "joulebook has no words for this reason.", "See REASON in `man squeue`, and the job:", _SHOW)
_AWAITED = re.compile(r"after\w*:([0-9]+(?:_[0-9]+)?)[^,?]*\(unfulfilled\)")


def wait_reason(job: Job, wait: Wait) -> WaitReason:
    reason = _reason(job, wait)
    is_of_one = reason.code.startswith(("Partition", "MaxMemPerLimit", "QOS", "Job's", "uid ", "AccountNot"))
    if reason.waiting_helps is False and is_of_one and "," in (job.partition or "") and wait.limit is None:
        text = f"{reason.text} That may hold for only one of its partitions, and it can still start in another."
        return replace(reason, text=text, waiting_helps=None)
    return reason


def _reason(job: Job, wait: Wait) -> WaitReason:
    if wait.code == "PartitionTimeLimit":
        return of_partition_time(job, wait)
    if wait.code == "PartitionNodeLimit":
        return of_partition_nodes(job, wait)
    if name := limit_name(wait.code):
        return of_limit(job, wait, name)
    spaced = wait.code.replace("_", " ")  # Some releases join a sentence's words.
    words = next((words for start, words in _REASONS.items() if re.match(start, spaced)), _UNKNOWN)
    if wait.code == "Dependency" and (awaited := _AWAITED.search(wait.detail or "")):
        words = words._replace(
            remedy=f"{words.remedy} To see how that job stands:", command=f"joulebook why {awaited[1]}"
        )
    facts = {
        "job": address(job),
        "base": shlex.quote(job.id.partition("_[")[0]),
        "user": shlex.quote(job.user or ""),
        "partition": job.partition,
        "first_partition": shlex.quote((job.partition or "").partition(",")[0]),
        "detail": f": {wait.detail}" if wait.detail and "Dependency" in wait.code else "",
    }
    if wait.detail and not facts["detail"]:
        facts["detail"] = f" ({wait.detail})"
    return WaitReason(
        code=wait.code,
        kind=words.kind,
        text=words.text.format(**facts),
        waiting_helps=words.waiting_helps,
        until=utc_moment(wait.until_s) if wait.until_s else None,
        remedy=words.remedy.format(**facts),
        command=words.command and words.command.format(**facts),
    )
