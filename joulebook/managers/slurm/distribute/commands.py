"""The Slurm commands behind `joulebook distribute`. None needs more than an ordinary user's rights."""

import contextlib
import grp
import os
import pwd
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from pathlib import Path

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.hostlist import expand_hosts
from joulebook.core.settings.collector import Distribute
from joulebook.managers.slurm.commands import accounting_rows, configuration, shown, text_of
from joulebook.managers.slurm.distribute.round import Access, Offerings, OwnAssociation, Partition, Phase, Qos, Route
from joulebook.managers.slurm.values import duration_s

_ASSOCIATION_FIELDS = ("Account", "Partition", "QOS", "DefaultQOS", "MaxWall", "MaxJobs", "MaxSubmit", "GrpJobs")
_QOS_FIELDS = ("Name", "MaxWall", "Preempt", "Flags", "MinTRES", "MaxJobsPU", "MaxSubmitPU", "GrpJobs")
_NOTHING = ("", "(null)", "N/A")
JOB_NAME_PREFIX = "joulebook-visit-"
_ADVICE = "Run joulebook distribute where you can submit jobs."
# A user's own defaults would give the collectors GPUs or whole nodes, or hide them from squeue and scancel.
_PERSONAL_PREFIXES = ("SBATCH_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_HINT")
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_RUNNING = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING")

_Rows = Iterable[Sequence[str]]


class SubmitLimitError(JoulebookError):
    """The user has as many jobs in the queue as are allowed."""


def forget_personal_defaults() -> None:
    for name in [name for name in os.environ if name.startswith(_PERSONAL_PREFIXES)]:
        del os.environ[name]


class Cluster:
    def __init__(self, options: Distribute) -> None:
        self._options = options
        self._uid = os.getuid()
        # The name is this run's alone, so it also finds a job whose id sbatch never got to print.
        self.job_name = JOB_NAME_PREFIX + os.urandom(4).hex()
        self._own = [f"--user={self._uid}", f"--name={self.job_name}"]
        self._has_submitted = False
        self._jobs_are_private = False

    def offerings(self) -> Offerings:
        config = configuration(advice=_ADVICE)
        self._jobs_are_private = "jobs" in config.get("privatedata", "")
        preemption = config.get("preempttype", "")
        try:
            partitions = read_partitions(
                shown("partition"),
                tiers_preempt="partition_prio" in preemption,
                is_root=self._uid == 0,
            )
            if "slurmdbd" not in config.get("accountingstoragetype", ""):
                return Offerings(partitions=partitions, groups=_groups())
            user, here = pwd.getpwuid(self._uid).pw_name, f"cluster={config.get('clustername', '')}"
            default = accounting_rows("user", "where", f"name={user}", fields=["DefaultAccount"])
            associations = read_associations(
                accounting_rows("assoc", "where", f"user={user}", here, fields=_ASSOCIATION_FIELDS),
                default[0][0] if default else "",
                accounting_rows("assoc", "where", "user=", here, fields=["Account", "ParentName"]),
            )
            qos = read_qos(accounting_rows("qos", fields=_QOS_FIELDS), qos_preempt="qos" in preemption)
        except (ValueError, KeyError) as error:
            raise InputError(f"Slurm's partitions and accounts cannot be read: {error}") from None
        enforced = "associations" in config.get("accountingstorageenforce", "")
        own = associations if associations or enforced else None
        return Offerings(partitions=partitions, associations=own, qos=qos, groups=_groups())

    def busy_nodes(self) -> dict[str, int]:
        """How many jobs run on each node that has any, collectors apart."""
        jobs: Counter[str] = Counter()
        visited: set[str] = set()
        # The name is cut short and comes last, since it is the user's text.
        for line in text_of(["squeue", "--all", "--noheader", "--states=RUNNING", "--format=%A|%N|%16j"]).splitlines():
            if found := re.fullmatch(r"\d+\|([^|\s]+)\|(.*)", line):
                with contextlib.suppress(InputError):
                    (visited if found[2].startswith(JOB_NAME_PREFIX) else jobs).update(expand_hosts(found[1]))
        if self._jobs_are_private:
            # Others' jobs are hidden, but the CPUs that they hold are not.
            listed = text_of(["sinfo", "--all", "--noheader", "--Node", "--format=%N %C"])
            for node, held in re.findall(r"^(\S+) (\d+)/", listed, re.MULTILINE):
                if int(held) > (node in visited):
                    jobs[node] = max(jobs[node], 1)
        return dict(jobs)

    def submit(self, node: str, route: Route, command: Sequence[str], log_path: Path) -> str:
        words = [
            *("sbatch", "--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", "--cpus-per-task=1"),
            f"--nodelist={node}",
            f"--partition={route.partition}",
            *([f"--account={route.account}"] if route.account else []),
            *([f"--qos={route.qos}"] if route.qos else []),
            f"--time={route.minutes}",
            f"--mem={self._options.memory_mib}M",
            f"--chdir={log_path.parent}",
            f"--output={log_path.name}",
            "--open-mode=truncate",
            *self._options.sbatch_flags,
            f"--job-name={self.job_name}",
            f"--wrap=exec {shlex.join(command)}",
        ]
        self._has_submitted = True
        try:
            said = text_of(words)
        except JoulebookError as error:
            if re.search("(Max|Grp)SubmitJob", str(error)):
                raise SubmitLimitError(str(error)) from None
            raise
        # A site's wrapper may print lines of its own.
        if not (found := re.search(r"^(\d+)(;\S+)?$", said, re.MULTILINE)):
            raise JoulebookError("sbatch printed no job id")
        return found[1]

    def states(self, job_ids: Sequence[str]) -> dict[str, tuple[Phase, str]]:
        """Of these jobs, and of any other that this run has in the queue."""
        listed = text_of(["squeue", "--all", "--noheader", "--states=all", *self._own, "--format=%A|%T|%r"])
        found = {job_id: _phase(state, why) for job_id, state, why in re.findall(r"(?m)^(\d+)\|(\w+)\|(.*)", listed)}
        if gone := [job_id for job_id in job_ids if job_id not in found]:
            # The controller forgets a job MinJobAge after its end.
            with contextlib.suppress(JoulebookError):
                ended = text_of(["sacct", "-nPX", f"--jobs={','.join(gone)}", "--format=JobIDRaw,State"])
                phases = {job_id: _phase(state, "") for job_id, state in re.findall(r"(?m)^(\d+)\|(\w+)", ended)}
                found |= {job_id: phase for job_id, phase in phases.items() if phase[0] in ("sampled", "failed")}
        lost: tuple[Phase, str] = ("failed", "Slurm no longer knows its job")
        return dict.fromkeys(job_ids, lost) | found

    def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            text_of(["scancel", "--quiet", *job_ids])

    def cancel_all(self) -> None:
        """Those of this run, and no others."""
        if self._has_submitted:
            text_of(["scancel", "--quiet", *self._own], advice=f"Run: scancel --name={self.job_name}")


def read_partitions(listed: Iterable[Mapping[str, str]], *, tiers_preempt: bool, is_root: bool) -> list[Partition]:
    return [
        Partition(
            name=fields["PartitionName"],
            nodes=frozenset(() if fields.get("Nodes", "") in _NOTHING else expand_hosts(fields["Nodes"])),
            limit_s=_limit_s(fields.get("MaxTime", "")),
            accounts=_access(fields, "Accounts"),
            qos=_access(fields, "Qos"),
            groups=Access() if is_root else _access(fields, "Groups"),
            own_qos=None if fields.get("QoS", "") in _NOTHING else fields["QoS"],
            tier=int(fields.get("PriorityTier", 1)),
            yields=tiers_preempt and fields.get("PreemptMode", "OFF") != "OFF",
            obstacle=_obstacle(fields, is_root),
        )
        for fields in listed
        if "PartitionName" in fields
    ]


def read_associations(rows: _Rows, default_account: str, tree: _Rows) -> list[OwnAssociation]:
    """Rows of _ASSOCIATION_FIELDS. `tree` has rows of Account and ParentName."""
    parent_of = {account: parent for account, parent in tree if parent}
    found = []
    for account, partition, qos, default_qos, wall, *job_limits in rows:
        line = [account]
        while (parent := parent_of.get(line[-1])) and parent not in line:
            line.append(parent)
        found.append(
            OwnAssociation(
                account=account,
                parents=tuple(line[1:]),
                partition=partition or None,
                qos=tuple(filter(None, qos.split(","))),
                default_qos=default_qos or None,
                is_default=account == default_account,
                limit_s=0 if "0" in job_limits else _limit_s(wall),
            )
        )
    return found


def read_qos(rows: _Rows, *, qos_preempt: bool) -> dict[str, Qos]:
    """Rows of _QOS_FIELDS."""
    found = {}
    for name, wall, preempted, flags, least, *job_limits in rows:
        needs_more = any(part not in ("", "cpu=1", "node=1") and part[:4] != "mem=" for part in least.split(","))
        closed = needs_more or "0" in job_limits or "RequiresReservation" in flags
        found[name] = Qos(limit_s=0 if closed else _limit_s(wall), preempts=qos_preempt and bool(preempted))
    return found


def _obstacle(fields: Mapping[str, str], is_root: bool) -> str | None:
    exclusive = fields.get("Exclusive")  # From 26.05 on, it replaces both older signs.
    obstacles = {
        f"it is {fields.get('State')}": fields.get("State", "UP") != "UP",
        "it gives out whole nodes": fields.get("OverSubscribe") == "EXCLUSIVE" or exclusive in ("NODE", "TOPO"),
        "it keeps users on separate nodes": fields.get("ExclusiveUser") == "YES" or exclusive == "USER",
        "its jobs need several nodes": fields.get("MinNodes", "0") not in ("0", "1"),
        "its jobs need a reservation": fields.get("ReqResv") == "YES",
        "it is for root": fields.get("RootOnly") == "YES" and not is_root,
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def _access(fields: Mapping[str, str], kind: str) -> Access:
    allowed, denied = fields.get(f"Allow{kind}", "ALL"), fields.get(f"Deny{kind}", "")
    return Access(None if allowed == "ALL" else frozenset(allowed.split(",")), frozenset(denied.split(",")) - {""})


def _limit_s(text: str) -> float:
    limit_s = None if text in ("", "UNLIMITED", "INFINITE", "NONE") else duration_s(text)
    return inf if limit_s is None else limit_s


def _phase(state: str, reason: str) -> tuple[Phase, str]:
    if state in _WAITING:
        return "waiting", reason
    if state in _RUNNING:
        return "running", ""
    return ("sampled", "") if state == "COMPLETED" else ("failed", f"its job ended as {state}")


def _groups() -> tuple[str, ...]:
    names = []
    for gid in {os.getgid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            names.append(grp.getgrgid(gid).gr_name)
    return tuple(names)
