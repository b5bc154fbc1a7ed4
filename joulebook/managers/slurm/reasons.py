"""Slurm's reasons for a pending job in plain words, with whether waiting helps and what to type."""

import math
import re
import shlex
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.core.jobs import Job, Wait, WaitKind, WaitReason
from joulebook.core.units import MIB
from joulebook.core.zones import utc_moment
from joulebook.managers.slurm.feeds import LimitName, limit_name
from joulebook.managers.slurm.values import duration_text

_NOUNS = {
    "cpu": "CPUs",
    "mem": "memory",
    "node": "nodes",
    "gres": "GPUs or other generic resources",
    "license": "licences",
    "bb": "burst buffer",
    "billing": "billing units",
    "energy": "energy",
    "unknown": "tracked resources",
    "jobs": "running jobs",
    "submit": "queued jobs",
    "wall": "time",
}
_FLAGS = {"cpu": "--ntasks, --cpus-per-task", "mem": "--mem", "node": "--nodes", "gres": "--gres", "wall": "--time"}
_SHARED_BY = {"User": "one user's jobs", "Account": "one account's jobs"}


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
        return _of_partition_time(job, wait)
    if wait.code == "PartitionNodeLimit":
        return _of_partition_nodes(job, wait)
    if name := limit_name(wait.code):
        return _of_limit(job, wait, name)
    spaced = wait.code.replace("_", " ")  # Some releases join a sentence's words.
    words = next((words for start, words in _REASONS.items() if re.match(start, spaced)), _UNKNOWN)
    if wait.code == "Dependency" and (awaited := _AWAITED.search(wait.detail or "")):
        words = words._replace(
            remedy=f"{words.remedy} To see how that job stands:", command=f"joulebook why {awaited[1]}"
        )
    detail = f": {wait.detail}" if "Dependency" in wait.code else f" ({wait.detail})"
    facts = {
        "job": _address(job),
        "base": shlex.quote(job.id.partition("_[")[0]),
        "user": shlex.quote(job.user or ""),
        "partition": job.partition,
        "first_partition": shlex.quote((job.partition or "").partition(",")[0]),
        "detail": detail if wait.detail else "",
    }
    return WaitReason(
        code=wait.code,
        kind=words.kind,
        text=words.text.format(**facts),
        waiting_helps=words.waiting_helps,
        until=utc_moment(wait.until_s) if wait.until_s else None,
        remedy=words.remedy.format(**facts),
        command=words.command and words.command.format(**facts),
    )


def _address(job: Job) -> str:
    """As Slurm's commands take it, from a shell. An array's throttle is no part of that."""
    tasks, throttle, _ = job.id.partition("%")
    return shlex.quote(tasks + "]" * bool(throttle))


def _of_partition_time(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code, waiting_helps=False)
    look = 'sinfo -o "%P %l"'
    if wait.limit and job.time_limit_s and job.time_limit_s <= wait.limit:
        text = f"Its time limit fits {wait.limit_of}, so this reason is out of date, or is another partition's."
        return reason(text=text, waiting_helps=None, remedy="Ask again in a minute.")
    if not wait.limit:
        text = f"It asks for {_asked_time(job)}, which is more than the partition {job.partition} allows."
        remedy = (
            f"Lower it with `scontrol update job={_address(job)} TimeLimit=...`, or move it. This lists the limits:"
        )
        return reason(text=text, remedy=remedy, command=look)
    return reason(
        text=f"It asks for {_asked_time(job)}, and {wait.limit_of} allows {duration_text(wait.limit)}.",
        remedy="Split the work, or use a partition that allows more. If it can finish in time:",
        command=f"scontrol update job={_address(job)} TimeLimit={duration_text(wait.limit)}",
    )


def _of_partition_nodes(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code, command='sinfo -o "%P %s %F"')
    remedy = "Cancel it, and submit it with other --nodes or to another partition. This lists their sizes:"
    if wait.limit is not None and job.nodes and job.nodes > wait.limit:
        text = f"It asks for {job.nodes} nodes, and {wait.limit_of} allows a job {wait.limit:.0f}."
        return reason(text=text, waiting_helps=False, remedy=remedy)
    text = (
        f"It asks for more or fewer nodes than the partition {job.partition} allows, or than it has in service. "
        "Waiting helps only if nodes that are down come back."
    )
    return reason(text=text, waiting_helps=None, remedy=remedy)


def _of_limit(job: Job, wait: Wait, name: LimitName) -> WaitReason:
    whose = wait.limit_of or ("its QOS, or its partition's" if name.of_qos else f"the account {job.account}, or yours")
    noun = "GPUs" if name.resource == "gres" and wait.limit is not None else _NOUNS[name.resource]
    about = f"{noun}{' times minutes' * bool(name.minutes)}"
    kind: WaitKind = "job_limit" if name.resource == "jobs" and not name.of_qos else "other"
    look = f"sacctmgr show qos format=Name,{name.field}%40"
    if not name.of_qos:
        look = f"sacctmgr show assoc tree format=Account,User,{name.field}%40"
    reason = partial(WaitReason, code=wait.code, kind=kind, command=look)
    asked, limit = _asked(job, name), wait.limit
    figure = "" if limit is None else f" is {_amount(name, limit)}"
    flag = _FLAGS.get(name.resource, "its request") + ", --time" * bool(name.minutes)
    flag += " or --qos" if name.of_qos else " or --account"
    again = f"Cancel it and submit it again, changing {flag}. This lists the limits:"

    if name.bound == "Min":
        return reason(
            text=f"In {whose}, the minimum of {about} for one job{figure or ' is not met'}.",
            waiting_helps=False,
            remedy=again,
        )
    if name.per in ("Job", "Node"):
        own = "" if asked is None or limit is None else f", and it asks for {_amount(name, asked)}"
        text = (
            f"In {whose}, the limit on {about} for one {name.per.lower()}{figure or ' is less than it asks for'}{own}."
        )
        if name.resource == "wall" and limit:
            command = f"scontrol update job={_address(job)} TimeLimit={duration_text(limit)}"
            remedy = f"Split the work, or use another {'QOS' if name.of_qos else 'account'}. If it can finish in time:"
            return reason(text=text, waiting_helps=False, remedy=remedy, command=command)
        return reason(text=text, waiting_helps=False, remedy=again)
    if name.minutes == "Mins" or name.resource == "wall":
        text = (
            f"Too little is left of an allowance of {about}, in {whose}. Waiting helps only if it is renewed, its "
            "use decays, or running jobs end early."
        )
        return reason(text=text, waiting_helps=None, remedy="Ask for less, or ask an administrator for more:")

    shared = f"In {whose}, the limit on {about} for {_SHARED_BY.get(name.per, 'all jobs together')}"
    if limit == 0:
        return reason(
            text=f"{shared} is 0.", waiting_helps=False, remedy="Ask an administrator. This lists the limits:"
        )
    if limit is not None and asked is not None and asked > limit:
        text = f"{shared}{figure}, and this job alone asks for {_amount(name, asked)}."
        return reason(text=text, waiting_helps=False, remedy=again)
    # A job that takes whole nodes counts for more than it asks.
    if limit is not None and asked is not None and not (job.exclusive and name.resource not in ("jobs", "node")):
        # In a tree of accounts, the one that is full need not be the one with the lowest limit.
        level = "" if name.of_qos or name.bound != "Grp" else ", or the limit of an account above or below it"
        text = f"{shared}{figure}. Running jobs take that up{level}."
        return reason(
            text=text, waiting_helps=True, remedy="Nothing. It can start once enough of them end.", command=None
        )
    text = f"{shared} has been reached. Waiting helps unless the limit is too low for this job alone."
    return reason(text=text, waiting_helps=None, remedy="Compare its request with the limits:")


def _asked(job: Job, name: LimitName) -> float | None:
    sizes = {"cpu": job.cpus, "mem": job.memory_bytes, "node": job.nodes, "gres": job.gpus}
    size = (sizes | {"jobs": 1, "wall": job.time_limit_s}).get(name.resource)
    if not size or (name.per == "Node" and job.nodes != 1):
        return None
    return job.time_limit_s and size * job.time_limit_s if name.minutes else size


def _amount(name: LimitName, amount: float) -> str:
    if name.resource == "wall":
        return duration_text(amount)
    amount /= 60 if name.minutes else 1
    return f"{amount / MIB:.0f}M" if name.resource == "mem" else f"{math.ceil(amount):,}"


def _asked_time(job: Job) -> str:
    return duration_text(job.time_limit_s) if job.time_limit_s else "unlimited time"
