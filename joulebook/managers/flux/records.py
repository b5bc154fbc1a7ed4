"""Flux's resource sets (RFC 20) and jobs, and the attempt that a job stands for."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Raw, Struct, field

from joulebook.core.hostlist import MAX_HOSTS, count_hosts, fold_hosts
from joulebook.core.job_ids import INSIDE, decimal_id
from joulebook.core.jobs import Job, JobKey, Period, Wait
from joulebook.core.nodes import NodeInfo
from joulebook.managers.commands import exit_code_of
from joulebook.managers.feeds import kept_wait

HOLD_URGENCY, DEFAULT_URGENCY = 0, 16

Seconds = Annotated[float, Meta(ge=0, lt=4.2e9)]
Count = Annotated[int, Meta(ge=0, lt=2**32)]
State = Literal["NEW", "DEPEND", "PRIORITY", "SCHED", "RUN", "CLEANUP", "INACTIVE"]

_RESULTS = {"COMPLETED": "COMPLETED", "CANCELED": "CANCELLED", "TIMEOUT": "TIMEOUT"}
_SPAN = re.compile("([0-9]{1,18})(?:-([0-9]{1,18}))?")
_HOST_PATTERN = re.compile(r"([^,\[]*)\[([^\]]*)\]([^,]*)|[^,]+")


class _Ranks(Struct):
    rank: str
    children: dict[str, str]


class _Execution(Struct):
    ranks: list[_Ranks] = field(name="R_lite")
    nodelist: list[str] = []


class ResourceSet(Struct):
    execution: _Execution


class Share(NamedTuple):
    """What a set holds under one broker. A host has one broker, except in a test instance."""

    host: str
    cores: int
    gpus: int


def shares_by_rank(resources: ResourceSet) -> dict[int, Share]:
    """Raises ValueError or InputError for a set that makes no sense."""
    hosts = hosts_in_order(",".join(resources.execution.nodelist))
    sizes: dict[int, tuple[int, int]] = {}
    for entry in resources.execution.ranks:
        size = (_count_ids(entry.children.get("core", "")), _count_ids(entry.children.get("gpu", "")))
        sizes |= dict.fromkeys(ids_in(entry.rank), size)
        if len(sizes) > len(hosts):
            break
    if len(sizes) != len(hosts):
        raise ValueError("R does not name one host for each rank")
    return {rank: Share(host, *sizes[rank]) for rank, host in zip(sorted(sizes), hosts)}


def nodes_of(shares: Iterable[Share], cluster: str) -> list[NodeInfo]:
    cores: Counter[str] = Counter()
    gpus: Counter[str] = Counter()
    for share in shares:
        cores[share.host] += share.cores
        gpus[share.host] += share.gpus
    # Flux hands out whole cores, whatever their threads.
    return [NodeInfo(host, cluster, cores[host] or None, threads_per_core=1, gpus=gpus[host]) for host in cores]


def ids_in(id_set: str) -> list[int]:
    if _count_ids(id_set) > MAX_HOSTS:
        raise ValueError(f"a set of ranks has more than {MAX_HOSTS:,} members, the limit")
    return [number for span in _spans(id_set) for number in span]


def _count_ids(id_set: str) -> int:
    return sum(map(len, _spans(id_set)))


def hosts_in_order(host_list: str) -> list[str]:
    """With repeats, since a host's place in the list says which rank it has."""
    count_hosts(host_list)
    hosts = []
    for item in _HOST_PATTERN.finditer(host_list):
        if item[2] is None:
            hosts.append(item[0])
            continue
        firsts = [text.partition("-")[0] for text in item[2].split(",")]
        for first, span in zip(firsts, _spans(item[2])):
            # The leading zeros of the list's first number hold for all of it.
            width = max(len(first), len(firsts[0]) if firsts[0].startswith("0") else 0)
            hosts += [f"{item[1]}{number:0{width}}{item[3]}" for number in span]
    return hosts


def _spans(id_set: str) -> list[range]:
    spans = []
    for text in filter(None, id_set.strip("[]").split(",")):
        found = _SPAN.fullmatch(text)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise ValueError(f"{id_set[:60]!r} is not a set of ids such as 0-3,8")
        spans.append(span)
    return spans


class JobException(Struct, frozen=True):
    type: str | None = None


class Record(Struct, frozen=True, kw_only=True):
    """Flux leaves out what does not apply."""

    id: int | float | str
    jobid: str | None = None  # the same in F58
    t_submit: Annotated[float, Meta(gt=0, lt=4.2e9)]
    state: State
    t_run: Seconds | None = None
    t_inactive: Seconds | None = None
    runtime: Annotated[float, Meta(gt=-4.2e9, lt=4.2e9)] | None = None  # by the clock of whoever listed it
    duration: Annotated[float, Meta(ge=0)] | None = None
    userid: int | None = None
    username: str | None = None
    bank: str | None = None
    project: str | None = None
    queue: str | None = None
    name: str | None = None
    urgency: int | None = None
    ntasks: Count | None = None
    ncores: Count | None = None
    nnodes: Count | None = None
    nodelist: str | None = None
    result: str | None = None
    waitstatus: Count | None = None
    exception: JobException | None = None
    dependencies: tuple[str, ...] | None = None
    annotations: Any = None  # A scheduler may put anything there.
    jobs: tuple[Raw, ...] = ()  # of the instance that it runs

    @property
    def number(self) -> str:
        """Raises ValueError. F58 comes first, because jq and JavaScript round the 64-bit number."""
        if (number := decimal_id(self.jobid or str(self.id))) is None:
            raise ValueError(f"{str(self.jobid or self.id)[:40]!r} is not a job id")
        return number

    @property
    def user(self) -> str | None:
        return self.username or (None if self.userid is None else str(self.userid))

    @property
    def account(self) -> str | None:
        return self.bank or self.project or None

    @property
    def waits(self) -> bool:
        return self.state in ("NEW", "DEPEND", "PRIORITY", "SCHED")


class Allocation(NamedTuple):
    """What a job was given, and when it gave which ranks back ahead of the others."""

    shares: dict[int, Share]
    releases: list[tuple[float, frozenset[int]]]


def _wait(record: Record) -> Wait:
    if record.urgency == HOLD_URGENCY:
        return kept_wait("held")
    match record.annotations:
        case {"sched": {"reason_pending": str(said)}} if record.state == "SCHED":
            return kept_wait(record.state, said)
    return kept_wait(record.state, ", ".join(record.dependencies or ()))


def job_of(
    record: Record, holding: Allocation | None = None, cluster: str | None = None, parent: JobKey | None = None
) -> Job:
    """Raises ValueError or InputError for a record that makes no sense."""
    start_s = None if record.waits else record.t_run or None
    # Its resources are held until it is inactive, through the epilog. flux-accounting charges the same span.
    end_s = (record.t_inactive or None) if record.state == "INACTIVE" else None
    if (record.state == "RUN" and start_s is None) or (record.state == "INACTIVE" and end_s is None):
        raise ValueError(f"its state is {record.state}, with no time for that")
    if start_s is not None and end_s is not None and end_s < start_s:
        raise ValueError("it ends before it starts")
    elapsed_s = 0.0 if start_s is None else max(record.runtime or 0, 0) if end_s is None else end_s - start_s
    if holding and holding.shares and start_s is not None:
        periods = _periods(holding, start_s, end_s, start_s + elapsed_s)
    else:
        hosts = list(dict.fromkeys(hosts_in_order(record.nodelist))) if record.nodelist else []
        nodes, cpus = len(hosts) or record.nnodes or None, record.ncores or None
        periods = [Period(start_s, end_s, elapsed_s, fold_hosts(hosts) or None, nodes, cpus, None, None)]
    last = periods[-1]
    return Job(
        id=f"{parent.id}{INSIDE}{record.number}" if parent else record.number,
        raw_id=None if parent else record.number,  # The nodes know only the outermost job.
        cluster=parent.cluster if parent else cluster,
        manager="flux",
        parent=parent,
        user=record.user,
        account=record.account,
        partition=record.queue or None,
        name=record.name or None,
        state=_state_of(record),
        exit_code=None if record.waitstatus is None else exit_code_of(record.waitstatus),
        blocked=record.waits and (record.state == "DEPEND" or record.urgency == HOLD_URGENCY),
        wait=_wait(record) if record.waits else None,
        submit_s=record.t_submit,
        start_s=start_s,
        end_s=end_s,
        elapsed_s=elapsed_s,
        time_limit_s=record.duration or None,
        node_list=last.node_list,
        nodes=last.nodes,
        cpus=last.cpus,
        tasks=record.ntasks or None,
        gpus=last.gpus,
        periods=tuple(periods) if len(periods) > 1 else (),
    )


def _state_of(record: Record) -> str:
    """In Slurm's words."""
    if record.state != "INACTIVE":
        return "PENDING" if record.waits else "RUNNING" if record.state == "RUN" else "COMPLETING"
    lost_a_node = record.exception is not None and record.exception.type == "node-failure"
    return _RESULTS.get(record.result or "", "NODE_FAIL" if lost_a_node else "FAILED")


def _periods(holding: Allocation, start_s: float, end_s: float | None, until_s: float) -> list[Period]:
    periods, held, since_s = [], holding.shares, start_s
    for time_s, ranks in holding.releases:
        left = {rank: share for rank, share in held.items() if rank not in ranks}
        if left and len(left) < len(held) and time_s < until_s:
            if time_s > since_s:
                periods.append(_period(held.values(), since_s, time_s, time_s))
            held, since_s = left, max(since_s, time_s)
    return [*periods, _period(held.values(), since_s, end_s, until_s)]


def _period(shares: Collection[Share], start_s: float, end_s: float | None, until_s: float) -> Period:
    hosts = list(dict.fromkeys(share.host for share in shares))
    cores, gpus = sum(share.cores for share in shares), sum(share.gpus for share in shares)
    elapsed_s = (until_s if end_s is None else end_s) - start_s
    return Period(start_s, end_s, elapsed_s, fold_hosts(hosts), len(hosts), cores or None, None, gpus)
