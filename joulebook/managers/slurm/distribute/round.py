"""One round of visits: which nodes to offer Slurm next, and through which partition, account and QOS."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil, inf
from typing import Literal

from msgspec import Struct

from joulebook.core.settings.collector import Distribute

_MAX_ROUTES_PER_PARTITION = 3
# For the collector to start, and to hand over its last samples.
_MARGIN_S = 60

Phase = Literal["waiting", "running", "sampled", "failed"]


class Visit(Struct, kw_only=True):
    """Where one node stands in the round."""

    node: str
    jobs: int = 0  # others' jobs there, when that was last seen
    tries: int = 0  # that came to nothing
    job_id: str | None = None  # while one is offered or running
    offered_s: float = 0
    is_running: bool = False
    sampled: bool = False
    problem: str | None = None


class Round:
    def __init__(self, options: Distribute) -> None:
        self._options = options
        self.visits: dict[str, Visit] = {}
        self._busy: set[str] = set()

    def see_busy_nodes(self, jobs_by_node: Mapping[str, int]) -> None:
        """A node that has become busy joins the round, and one that has become idle is passed over."""
        self._busy = set(jobs_by_node)
        for node, jobs in jobs_by_node.items():
            self.visits.setdefault(node, Visit(node=node)).jobs = jobs

    @property
    def live(self) -> list[Visit]:
        """Those with a job in Slurm, the most wanted first."""
        return sorted((visit for visit in self.visits.values() if visit.job_id), key=_rank)

    @property
    def queue(self) -> list[Visit]:
        """Those still to be offered. Every node gets its first try before any gets a second."""
        open_ = (self.visits[node] for node in self._busy)
        left = (visit for visit in open_ if not (visit.sampled or visit.job_id) and visit.tries < self._options.tries)
        return sorted(left, key=_rank)

    @property
    def is_over(self) -> bool:
        return not self.live and not self.queue

    def room(self) -> int:
        """How many to offer now. Twice the vacancies are offered, but half at a time, so that few start too many."""
        waiting = sum(not visit.is_running for visit in self.live)
        return min(self._vacancies(), max(0, 2 * self._vacancies() - waiting))

    def offered(self, visit: Visit, job_id: str, now_s: float) -> None:
        visit.job_id, visit.offered_s = job_id, now_s

    def missed(self, visit: Visit, problem: str, *, for_good: bool = False) -> None:
        _withdraw(visit)
        visit.problem = problem
        visit.tries = self._options.tries if for_good else visit.tries + 1

    def see_jobs(self, states: Mapping[str, tuple[Phase, str]], now_s: float) -> list[str]:
        """Takes each live job's phase and the reason for it, and returns the ids of the jobs to cancel."""
        unwanted, started = [], []
        for visit in self.live:
            job_id = visit.job_id or ""
            phase, reason = states[job_id]
            if phase == "sampled":
                _withdraw(visit)
                visit.sampled, visit.problem = True, None
            elif phase == "failed":
                self.missed(visit, reason)
            elif phase == "running":
                started += [] if visit.is_running else [visit]
            elif now_s - visit.offered_s >= self._options.wait_s:
                unwanted.append(job_id)
                self.missed(visit, f"its job did not start within {self._options.wait_s:g} s ({reason})")
        # A visit that is under way is never ended for one that has just begun.
        vacancies = self._vacancies()
        for visit in started[:vacancies]:
            visit.is_running = True
        surplus = started[vacancies:]
        waiting = [visit for visit in self.live if not visit.is_running and visit not in surplus]
        for visit in surplus + waiting[2 * self._vacancies() :]:
            unwanted.append(visit.job_id or "")
            _withdraw(visit)
        return unwanted

    def _vacancies(self) -> int:
        return self._options.at_once - sum(visit.is_running for visit in self.visits.values())


def _rank(visit: Visit) -> tuple[int, int, str]:
    return visit.tries, -visit.jobs, visit.node


def _withdraw(visit: Visit) -> None:
    visit.job_id, visit.is_running = None, False


class Access(Struct, frozen=True):
    """A pair of lists such as AllowAccounts and DenyAccounts."""

    allowed: frozenset[str] | None = None  # None: all
    denied: frozenset[str] = frozenset()

    def admits(self, *names: str) -> bool:
        """Whether it admits what goes by any of these names. Slurm ignores the denials where there is an allow list."""
        return self.denied.isdisjoint(names) if self.allowed is None else not self.allowed.isdisjoint(names)


class Partition(Struct, frozen=True, kw_only=True):
    name: str
    nodes: frozenset[str]
    limit_s: float = inf
    accounts: Access = Access()
    qos: Access = Access()
    groups: Access = Access()
    own_qos: str | None = None
    tier: int = 1
    yields: bool = False  # whether its jobs are preempted by those of a higher tier
    obstacle: str | None = None  # why no collector can run here, whoever submits it


class OwnAssociation(Struct, frozen=True, kw_only=True):
    account: str
    parents: tuple[str, ...] = ()
    partition: str | None = None
    qos: tuple[str, ...] = ()
    default_qos: str | None = None
    is_default: bool = False
    limit_s: float = inf  # 0 where it may run no job


class Qos(Struct, frozen=True, kw_only=True):
    limit_s: float = inf  # 0 where it may run no job as small as a collector's
    preempts: bool = False


class Offerings(Struct, frozen=True, kw_only=True):
    """What the cluster has for one user."""

    partitions: Sequence[Partition]
    associations: Sequence[OwnAssociation] | None = None  # None where Slurm asks for no account
    qos: Mapping[str, Qos] = {}
    groups: tuple[str, ...] = ()


class Route(Struct, frozen=True):
    partition: str
    account: str | None
    qos: str | None
    visit_s: float  # shorter than was wanted, where a limit demands it
    minutes: int  # the job's time limit


class Routes(Struct, frozen=True):
    by_node: dict[str, list[Route]]  # the best first
    unusable: dict[str, str]  # why, by partition


def choose_routes(offerings: Offerings, options: Distribute) -> Routes:
    """Partitions with many nodes come first, and of those the ones with short limits, whose queues move quickest."""
    routes = Routes({}, {})
    for partition in sorted(offerings.partitions, key=lambda one: (-len(one.nodes), one.limit_s, one.name)):
        if options.partitions and partition.name not in options.partitions:
            continue
        obstacle = _obstacle(partition, offerings)
        found = [] if obstacle else _partition_routes(partition, offerings, options)
        if not found:
            routes.unusable[partition.name] = obstacle or "no account and QOS of yours may run a one-CPU job there"
            continue
        for node in partition.nodes:
            routes.by_node.setdefault(node, []).extend(found)
    for found in routes.by_node.values():
        found.sort(key=lambda route: -route.visit_s)
    return routes


def _obstacle(partition: Partition, offerings: Offerings) -> str | None:
    if partition.obstacle:
        return partition.obstacle
    if not partition.groups.admits(*offerings.groups):
        return "it is for other groups"
    for other in offerings.partitions:
        if other.yields and other.tier < partition.tier and not other.nodes.isdisjoint(partition.nodes):
            return f"a job there could preempt those of {other.name}"
    return None


def _partition_routes(partition: Partition, offerings: Offerings, options: Distribute) -> list[Route]:
    limit_s = min(partition.limit_s, offerings.qos.get(partition.own_qos or "", Qos()).limit_s)
    if offerings.associations is None:
        account, qos = next(iter(options.accounts), None), next(iter(options.qos), None)
        found = [_route(partition, account, qos, limit_s, options)]
    else:
        found = [
            _route(partition, association.account, name, min(limit_s, association.limit_s, qos.limit_s), options)
            for association in _associations(partition, offerings.associations, options)
            for name, qos in _usable_qos(partition, association, offerings, options)
        ]
    found.sort(key=lambda route: -route.visit_s)
    return [route for route in found if route.visit_s > 0][:_MAX_ROUTES_PER_PARTITION]


def _associations(partition: Partition, own: Sequence[OwnAssociation], options: Distribute) -> list[OwnAssociation]:
    # One that is made for the partition takes the place of the account's general one.
    by_account = {one.account: one for name in (None, partition.name) for one in own if one.partition == name}
    usable = [one for one in by_account.values() if partition.accounts.admits(one.account, *one.parents)]
    if options.accounts:
        return [one for account in options.accounts for one in usable if one.account == account]
    return sorted(usable, key=lambda one: (not one.is_default, one.account))


def _usable_qos(
    partition: Partition, association: OwnAssociation, offerings: Offerings, options: Distribute
) -> Iterator[tuple[str, Qos]]:
    def preference(name: str) -> tuple[bool, float, str]:
        return name != (association.default_qos or "normal"), offerings.qos.get(name, Qos()).limit_s, name

    for name in options.qos or sorted(association.qos, key=preference):
        qos = offerings.qos.get(name, Qos())
        if name in association.qos and partition.qos.admits(name) and not qos.preempts:
            yield name, qos


def _route(partition: Partition, account: str | None, qos: str | None, limit_s: float, options: Distribute) -> Route:
    visit_s = min(options.visit_s, max(limit_s - _MARGIN_S, limit_s / 2))
    return Route(partition.name, account, qos, visit_s, ceil(min(visit_s + _MARGIN_S, limit_s) / 60))
