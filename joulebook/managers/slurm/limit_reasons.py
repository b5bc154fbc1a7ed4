"""Tells the owner of a pending job which limit it has met, and whether it can ever get under it."""

import math
import shlex
from functools import partial

from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S, MIB
from joulebook.core.waits import Wait, WaitKind, WaitReason
from joulebook.managers.slurm.limits import LimitName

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


def address(job: Job) -> str:
    """As Slurm's commands take it, from a shell. An array's throttle is no part of that."""
    tasks, throttle, _ = job.id.partition("%")
    return shlex.quote(tasks + "]" * bool(throttle))


def of_partition_time(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code, waiting_helps=False)
    look = 'sinfo -o "%P %l"'
    if wait.limit and job.time_limit_s and job.time_limit_s <= wait.limit:
        text = f"Its time limit fits {wait.limit_of}, so this reason is out of date, or is another partition's."
        return reason(text=text, waiting_helps=None, remedy="Ask again in a minute.")
    if not wait.limit:
        text = f"It asks for {_asked_time(job)}, which is more than the partition {job.partition} allows."
        remedy = f"Lower it with `scontrol update job={address(job)} TimeLimit=...`, or move it. This lists the limits:"
        return reason(text=text, remedy=remedy, command=look)
    return reason(
        text=f"It asks for {_asked_time(job)}, and {wait.limit_of} allows {_time(wait.limit)}.",
        remedy="Split the work, or use a partition that allows more. If it can finish in time:",
        command=f"scontrol update job={address(job)} TimeLimit={_time(wait.limit)}",
    )


def of_partition_nodes(job: Job, wait: Wait) -> WaitReason:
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


def of_limit(job: Job, wait: Wait, name: LimitName) -> WaitReason:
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
            command = f"scontrol update job={address(job)} TimeLimit={_time(limit)}"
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
        return _time(amount)
    amount /= 60 if name.minutes else 1
    return f"{amount / MIB:.0f}M" if name.resource == "mem" else f"{math.ceil(amount):,}"


def _asked_time(job: Job) -> str:
    return _time(job.time_limit_s) if job.time_limit_s else "unlimited time"


def _time(length_s: float) -> str:
    days, rest_s = divmod(int(length_s), int(DAY_S))
    return f"{days}-" * bool(days) + f"{rest_s // 3600:02}:{rest_s // 60 % 60:02}:{rest_s % 60:02}"
