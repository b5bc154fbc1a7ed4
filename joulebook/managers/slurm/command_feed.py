"""Follows Slurm through squeue, sacct, scontrol, sinfo and sacctmgr."""

import contextlib
import re
import time
from collections.abc import Sequence
from datetime import UTC
from functools import cached_property

from msgspec.structs import replace

from joulebook.core.accounts import Association
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.text import printable
from joulebook.managers.feeds import warn_of_unread
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm import values
from joulebook.managers.slurm.commands import (
    QUICK_TIMEOUT_S,
    accounting_rows,
    configuration,
    output_of,
    queue_rows,
    text_of,
)
from joulebook.managers.slurm.feeds import ENDING_STATES, Pending, SlurmFeed, node_info, queued_job, waiting_job
from joulebook.managers.slurm.limits import Limits
from joulebook.managers.slurm.sacct import SACCT_TIMEOUT_S, read_dumps, sacct_command, sacct_time

_QUEUE_FIELDS = (
    *("JobArrayID", "JobID", "UserName", "Account", "Partition", "State", "SubmitTime", "StartTime", "TimeUsed"),
    *("TimeLimit", "NodeList", "tres-alloc", "RestartCnt", "Name"),
    *("Comment", "Reason", "EligibleTime", "Dependency", "Licenses", "Reservation", "QOS", "admin_comment"),
)
# From this release on, OverSubscribe is NO for an ordinary job too, and a new field tells of whole nodes.
_FIRST_WITH_EXCLUSIVE = (26, 5)
_WHOLE_NODES = {"OverSubscribe": ("NO", "EXCLUSIVE"), "Exclusive": ("NODE", "TOPO")}
_SWITCH = re.compile(r"^ +SuspendTime=(\w+) SecsPreSuspend=(\d+)", re.MULTILINE)


class CommandFeed(SlurmFeed):
    ids_at_a_time = 1000

    def __init__(self) -> None:
        self._cluster: str | None = None
        self._limits = Limits(self.cluster)

    def cluster(self) -> str:
        if self._cluster is None:
            if not (name := configuration(QUICK_TIMEOUT_S).get("clustername")):
                raise JoulebookError("scontrol show config names no cluster")
            self._cluster = name
        return self._cluster

    def queue(self) -> list[Job]:
        cluster, asked_s = self.cluster(), int(time.time())
        jobs = []
        field = self._sharing_field
        for *cells, sharing in queue_rows((*_QUEUE_FIELDS, field), "--noconvert", "--states=all"):
            try:
                jobs.append(_queued(cells, cluster, asked_s, exclusive=sharing in _WHOLE_NODES[field]))
            except ValueError as error:
                warn_of_unread(f"job {printable(cells[0][:40])} of squeue", [str(error)])
        return jobs

    def with_limits(self, jobs: list[Job]) -> list[Job]:
        return list(map(self._limits.added_to, jobs))

    def last_switch(self, job: Job) -> tuple[float, float] | None:
        try:
            shown = text_of(["scontrol", "show", "job", job.id], QUICK_TIMEOUT_S)
        except JoulebookError:
            return None  # The controller forgets a job a few minutes after its end.
        found = _SWITCH.findall(shown)
        # A second match is a job's name or comment posing as the field.
        if len(found) != 1 or not found[0][0].isdecimal() or f"StartTime={job.start_s or 0:.0f} " not in shown:
            return None
        return float(found[0][0]), float(found[0][1])

    def nodes(self) -> list[NodeInfo]:
        sinfo = ["sinfo", "--noheader", "--Node", "--all", "--exact", "--format=%N|%c|%X|%Y|%m|%R|%l|%G"]
        lines = text_of(sinfo, QUICK_TIMEOUT_S).splitlines()
        cluster = None
        with contextlib.suppress(JoulebookError):  # Nodes can still be matched by name.
            cluster = self.cluster() if lines else None
        nodes: dict[str, NodeInfo] = {}
        for line in lines:
            if node := _node(line):
                earlier = nodes.get(node.name) or NodeInfo(node.name)
                nodes[node.name] = replace(
                    node,
                    cluster=cluster,
                    partitions=earlier.partitions + node.partitions,
                    time_limits_s=earlier.time_limits_s + node.time_limits_s,
                )
        return list(nodes.values())

    def powered_down(self) -> list[str]:
        # The short forms of the state show one flag only, which need not be this one.
        sinfo = ["sinfo", "--noheader", "--Node", "--all", "--Format=NodeList:256,StateComplete:256"]
        rows = map(str.split, text_of(sinfo, QUICK_TIMEOUT_S).splitlines())
        states = {row[0]: row[1] for row in rows if len(row) == 2}
        return [name for name, state in states.items() if "POWERED_DOWN" in state.upper().split("+")]

    def accounts(self) -> list[Association]:
        cluster = self.cluster()
        overseen = accounting_rows("account", "withcoord", fields=("Account", "Coordinators"))
        coordinators = {account: tuple(sorted(filter(None, names.split(",")))) for account, names in overseen}
        fields = ("Account", "User", "Partition", "ParentName", "Share")
        rows = accounting_rows("assoc", f"cluster={cluster}", fields=fields)
        return [
            Association(
                account=account,
                user=user or None,
                partition=partition or None,
                cluster=cluster,
                parent=None if user else parent or None,
                shares=int(shares) if shares.isdecimal() else None,
                coordinators=() if user else coordinators.get(account, ()),
            )
            for account, user, partition, parent, shares in rows
        ]

    @cached_property
    def _sharing_field(self) -> str:
        release = re.match(r"slurm\S* (\d+)\.(\d+)", text_of(["squeue", "--version"], QUICK_TIMEOUT_S))
        is_new = release and (int(release[1]), int(release[2])) >= _FIRST_WITH_EXCLUSIVE
        return "Exclusive" if is_new else "OverSubscribe"

    @cached_property
    def _sacct(self) -> list[str]:
        return [*sacct_command(advice=""), "--allusers", "--local"]

    def _raw_ids_ended(self, since_s: int, until_s: int) -> list[str]:
        sacct = ["sacct", "--allusers", "--local", "--duplicates", "--allocations", "--noheader", "--parsable2"]
        sacct += [f"--starttime={sacct_time(since_s)}", f"--endtime={sacct_time(until_s)}"]
        return text_of([*sacct, f"--state={','.join(ENDING_STATES)}", "--format=JobIDRaw"], SACCT_TIMEOUT_S).split()

    def _listing(self, raw_ids: Sequence[str]) -> Listing:
        with output_of([*self._sacct, f"--jobs={','.join(raw_ids)}"], SACCT_TIMEOUT_S) as output:
            return read_dumps([Source("sacct", output, "utf-8")], ReadOptions(zone=UTC))


def _queued(cells: list[str], cluster: str, asked_s: int, *, exclusive: bool) -> Job:
    *facts, comment, reason, eligible, dependency, licences, reservation, qos, admin_comment = cells
    job_id, raw_id, user, account, partition, state, submit, start, used, limit, hosts, tres, restarts, name = facts
    start_s, elapsed_s = float(start) if start.isdecimal() else None, values.duration_s(used)
    job = Job(
        id=job_id,
        raw_id=raw_id,
        cluster=cluster,
        attempt=values.count(restarts) or 0,
        user=user or None,
        account=account or None,
        partition=partition or None,
        name=name or None,
        state=state,
        submit_s=float(submit),
        start_s=start_s,
        elapsed_s=elapsed_s,
        # squeue counts up to a moment after it was asked, so this never overstates.
        suspended_s=None if start_s is None or elapsed_s is None else max(asked_s - start_s - elapsed_s, 0),
        time_limit_s=values.duration_s(limit) if limit[:1].isdigit() else None,
        node_list=values.host_list(hosts),
    )
    deferred_s = int(eligible) if eligible.isdecimal() and int(eligible) > asked_s + 1 else None
    pending = Pending(reason, deferred_s, dependency, licences, reservation, qos, admin_comment)
    return waiting_job(queued_job(job, tres), comment, pending, exclusive=exclusive)


def _node(line: str) -> NodeInfo | None:
    try:
        name, *numbers, partition, limit, gres = (cell.strip() for cell in line.split("|", 7))
        limit_s = values.duration_s(limit) if limit[:1].isdigit() else None
        cpus, sockets, cores_per_socket, memory_mb = (int(number.rstrip("+")) for number in numbers)
    except ValueError:
        return None
    node = node_info(name, cpus, sockets, cores_per_socket, memory_mb, gres)
    limits_s = ((partition, int(limit_s)),) if limit_s else ()
    return replace(node, partitions=(partition,), time_limits_s=limits_s) if partition else node
