"""The simulated cluster: its nodes, the jobs that wait, and those that run at full power or under a limit."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec import Struct
from msgspec.structs import asdict, replace

from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import joined
from joulebook.core.settings.scheduler import Devices
from joulebook.scheduler.decisions import Limit, Start, Switch
from joulebook.scheduler.policies.power_down import RATE_WINDOW_S
from joulebook.scheduler.simulation.records import NodeGroup, Predicted, Request, TraceJob
from joulebook.scheduler.snapshot import Member, Node, Nodes, Pending, Pool, Running

Cores = tuple[int, int]  # the end is left out
# Keeps the end of a job finite where devices could be limited to nothing.
_LEAST_SPEED = 0.01
# Where a policy reorders the queue, this many of each user's jobs are in view wherever they stand.
_JOBS_PER_USER = 8


class _Pool(Struct, gc=False):
    group: NodeGroup  # its first
    cpus: int = 0
    free_cpus: int = 0
    off_cpus: int = 0
    idle_watts: float = 0.0
    open: list[int] = []  # a heap of the nodes that may have a free core

    def view(self) -> Pool:
        return Pool(
            name=self.group.partition,
            cpus=self.cpus,
            free_cpus=self.free_cpus,
            off_cpus=self.off_cpus,
            idle_watts_per_cpu=self.idle_watts / self.cpus,
            speed=self.group.speed,
            power_factor=self.group.power_factor,
        )


class Host(Struct, gc=False, eq=False):
    index: int
    name: str
    group: NodeGroup
    pool: _Pool
    free: list[Cores]
    free_cpus: int
    listed: bool = True  # in its pool's heap

    def view(self, since_s: float) -> Node:
        return Node(self.name, self.group.partition, self.group.cpus, since_s)


Holding = list[tuple[Host, Cores]]


class Cluster:
    """A job gets the lowest free cores, which packs the nodes and leaves the last ones idle."""

    def __init__(self, groups: Sequence[NodeGroup], now_s: float) -> None:
        self.pools: dict[str, _Pool] = {}
        self._hosts: list[Host] = []
        self.cpus = 0
        for group in groups:
            for name in group.names:
                pool = self.pools.setdefault(group.partition, _Pool(group))
                pool.open.append(len(self._hosts))
                cores = self.cpus, self.cpus + group.cpus
                self._hosts.append(Host(len(self._hosts), name, group, pool, [cores], group.cpus))
                self.cpus += group.cpus
                pool.cpus = pool.free_cpus = pool.cpus + group.cpus
                pool.idle_watts += group.idle_watts
        self._by_name = {host.name: host for host in self._hosts}
        if len(self._by_name) < len(self._hosts):
            twice = next(host.name for host in self._hosts if self._by_name[host.name] is not host)
            raise JoulebookError(f"the node {twice} is in the cluster twice. Name each node once.")
        self.idle_watts = sum(pool.idle_watts for pool in self.pools.values())
        self.saved_watts = 0.0  # by the nodes that are off
        self.busy_cpus = 0
        self.suspends = 0
        self.off: OrderedDict[int, Node] = OrderedDict()
        self._idle = OrderedDict((host.index, host.view(now_s)) for host in reversed(self._hosts))
        self._booting: dict[int, Node] = {}
        self._boots: list[tuple[float, int]] = []
        self._parked: dict[int, Cores] = {}  # the cores of the nodes that are not up
        self._suspended_s: deque[float] = deque()
        self._resumed_s: deque[float] = deque()

    @property
    def next_boot_s(self) -> float:
        return self._boots[0][0] if self._boots else inf

    def nodes(self, now_s: float) -> Nodes:
        for times_s in (self._suspended_s, self._resumed_s):
            while times_s and times_s[0] + RATE_WINDOW_S <= now_s:
                times_s.popleft()
        return Nodes(
            idle=self._idle.values(),
            off=self.off.values(),
            booting=self._booting.values(),
            suspended_s=self._suspended_s,
            resumed_s=self._resumed_s,
        )

    def take(self, cpus: int, partition: str | None) -> Holding | None:
        """None if too few are free."""
        pools = list(self.pools.values()) if partition is None else [self.pools[partition]]
        if cpus > sum(pool.free_cpus for pool in pools):
            return None
        self.busy_cpus += cpus
        holding: Holding = []
        for pool in pools:
            while cpus and pool.free_cpus:
                host = self._hosts[pool.open[0]]
                if not host.free:
                    heappop(pool.open)
                    host.listed = False
                    continue
                self._idle.pop(host.index, None)
                first, end = host.free.pop(0)
                if end - first > cpus:
                    host.free.insert(0, (first + cpus, end))
                    end = first + cpus
                holding.append((host, (first, end)))
                cpus -= end - first
                host.free_cpus -= end - first
                pool.free_cpus -= end - first
        return holding

    def give_back(self, holding: Holding, now_s: float) -> None:
        for host, cores in holding:
            self.busy_cpus -= cores[1] - cores[0]
            self._free(host, cores, now_s)

    def switch(self, switch: Switch, now_s: float) -> bool:
        """False if the node is in no state for it."""
        host = self._by_name.get(switch.node)
        if host is None or (self._idle if switch.ready_s is None else self.off).pop(host.index, None) is None:
            return False
        cpus, saved_watts = host.group.cpus, host.group.idle_watts - host.group.off_watts
        if switch.ready_s is None:
            self.off[host.index] = host.view(now_s)
            self.off.move_to_end(host.index, last=False)  # The last to go is the first to come back.
            self._parked[host.index] = host.free.pop()
            host.free_cpus = 0
            host.pool.free_cpus -= cpus
            host.pool.off_cpus += cpus
            self.saved_watts += saved_watts
            self._suspended_s.append(now_s)
            self.suspends += 1
        else:
            self._booting[host.index] = host.view(switch.ready_s)
            heappush(self._boots, (max(switch.ready_s, now_s), host.index))
            host.pool.off_cpus -= cpus
            self.saved_watts = self.saved_watts - saved_watts if self.off else 0.0
            self._resumed_s.append(now_s)
        return True

    def finish_boots(self, now_s: float) -> None:
        while self._boots and self._boots[0][0] <= now_s:
            index = heappop(self._boots)[1]
            del self._booting[index]
            self._free(self._hosts[index], self._parked.pop(index), now_s)

    def _free(self, host: Host, cores: Cores, now_s: float) -> None:
        host.free = joined([*host.free, cores]) if host.free else [cores]
        host.free_cpus += cores[1] - cores[0]
        host.pool.free_cpus += cores[1] - cores[0]
        if not host.listed:
            host.listed = True
            heappush(host.pool.open, host.index)
        if host.free_cpus == host.group.cpus:
            self._idle[host.index] = host.view(now_s)


class Run(Struct, gc=False, kw_only=True):
    job: TraceJob
    start: Start
    holding: Holding
    start_s: float
    run_s: float  # in this shape, with no limit
    watts: float
    end_s: float
    drawn_watts: float
    since_s: float  # of drawn_watts
    saved_j: float = 0.0  # against drawing `watts` all along
    speed: float = 1.0
    limited: bool = False
    oversize: bool = False
    tightens_s: float | None = None


class Runs:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.by_id: dict[str, Run] = {}
        self.views: dict[str, Running] = {}
        self.watts = 0.0  # with no limits
        self._limited: dict[str, Run] = {}
        self._ends: list[tuple[float, int, str]] = []
        self._order = count()

    @property
    def drawn_watts(self) -> float:
        return self.watts - sum([run.watts - run.drawn_watts for run in self._limited.values()])

    @property
    def withheld_watts(self) -> float:
        """By the limits that are decided, whether or not they have taken hold."""
        return sum([run.watts - self._allowed_watts(run) for run in self._limited.values()])

    @property
    def next_s(self) -> float:
        self._drop_moved_ends()
        due_s = [run.tightens_s for run in self._limited.values() if run.tightens_s is not None]
        return min([self._ends[0][0] if self._ends else inf, *due_s])

    def add(self, run: Run, partitions: tuple[str, ...]) -> None:
        start = run.start
        self.by_id[start.job] = run
        self.views[start.job] = Running(
            id=start.job,
            cpus=start.cpus,
            watts=run.watts,
            end_s=run.start_s + start.limit_s,
            partitions=partitions,
            floor_watts=run.watts * self._devices.floor if self._devices.limited and not start.alone else None,
            alone=start.alone,
        )
        self.watts += run.watts
        heappush(self._ends, (run.end_s, next(self._order), start.job))

    def limit(self, limit: Limit, now_s: float) -> None:
        """A lower limit takes hold after the devices' delay, and a higher one at once."""
        view = self.views.get(limit.job)
        if view is None or view.floor_watts is None:
            return
        run = self._limited[limit.job] = self.by_id[limit.job]
        watts = None if limit.watts is None or limit.watts >= run.watts else max(limit.watts, view.floor_watts)
        self.views[limit.job] = replace(view, limit_watts=watts)
        if self._allowed_watts(run) >= run.drawn_watts:
            self._follow_limit(run, now_s)
        elif run.tightens_s is None:
            run.tightens_s = now_s + self._devices.delay_s

    def advance(self, now_s: float) -> list[Run]:
        """The runs that end now."""
        ended = []
        self._drop_moved_ends()
        while self._ends and self._ends[0][0] <= now_s:
            job_id = heappop(self._ends)[2]
            run = self.by_id.pop(job_id)
            del self.views[job_id]
            self._limited.pop(job_id, None)
            self.watts = self.watts - run.watts if self.by_id else 0.0
            run.saved_j += (run.watts - run.drawn_watts) * (now_s - run.since_s)
            ended.append(run)
            self._drop_moved_ends()
        for run in [run for run in self._limited.values() if run.tightens_s is not None and run.tightens_s <= now_s]:
            self._follow_limit(run, now_s)
        return ended

    def _follow_limit(self, run: Run, now_s: float) -> None:
        watts = self._allowed_watts(run)
        run.tightens_s = None
        if watts == run.watts:
            del self._limited[run.start.job]
        if watts == run.drawn_watts:
            return
        speed = max((watts / run.watts) ** self._devices.speed_exponent, _LEAST_SPEED)
        run.saved_j += (run.watts - run.drawn_watts) * (now_s - run.since_s)
        run.end_s = now_s + (run.end_s - now_s) * run.speed / speed
        run.drawn_watts, run.since_s, run.speed, run.limited = watts, now_s, speed, True
        heappush(self._ends, (run.end_s, next(self._order), run.start.job))

    def _allowed_watts(self, run: Run) -> float:
        limit_watts = self.views[run.start.job].limit_watts
        return run.watts if limit_watts is None else limit_watts

    def _drop_moved_ends(self) -> None:
        while self._ends:
            end_s, _, job_id = self._ends[0]
            if (run := self.by_id.get(job_id)) is not None and run.end_s == end_s:
                return
            heappop(self._ends)


class Waiting:
    """The queue. The policies see its front, so a decision costs the same however long it grows."""

    def __init__(self, predict: Callable[[Request], Predicted], depth: int, *, by_user: bool) -> None:
        self._predict = predict
        self._depth = depth
        self._per_user = _JOBS_PER_USER if by_user else 0
        self.in_view: dict[str, Pending] = {}
        self.deferred: dict[str, Pending] = {}
        self.unplanned: list[str] = []  # in view, with a deadline, and not yet seen by a decision
        self._returns: list[tuple[float, int, str]] = []
        self._behind: OrderedDict[str, Request] = OrderedDict()
        self._behind_by_user: defaultdict[Member, deque[Request]] = defaultdict(deque)
        self._seen_by_user: Counter[Member] = Counter()
        self._changed: dict[Member, None] = {}

    def __len__(self) -> int:
        return len(self.in_view) + len(self._behind) + len(self.deferred)

    @property
    def next_return_s(self) -> float:
        return self._returns[0][0] if self._returns else inf

    def submit(self, request: Request) -> None:
        member = request.user, request.account
        self._behind[request.id] = request
        self._behind_by_user[member].append(request)
        self._changed[member] = None

    def remove(self, job_id: str) -> Pending:
        job = self.in_view.pop(job_id)
        self._seen_by_user[job.user, job.account] -= 1
        self._changed[job.user, job.account] = None
        return job

    def defer(self, job_id: str, until_s: float, place: int) -> None:
        self.deferred[job_id] = replace(self.remove(job_id), not_before_s=until_s)
        heappush(self._returns, (until_s, place, job_id))

    def settle_start_times(self) -> None:
        """A job's start time is chosen once, as it is live."""
        for job_id in self.unplanned:
            if (job := self.in_view.get(job_id)) is not None:
                self.in_view[job_id] = replace(job, not_before_s=job.submit_s)
        self.unplanned.clear()

    def bring_into_view(self, now_s: float) -> bool:
        """Whether any job came."""
        before = len(self.in_view)
        # Those whose time has come get room of their own, so that a full queue does not hide them.
        while self._returns and self._returns[0][0] <= now_s and len(self.in_view) < 2 * self._depth + self._users_room:
            self._show(self.deferred.pop(heappop(self._returns)[2]))
        while self._behind and len(self.in_view) < self._depth:
            request = next(iter(self._behind.values()))
            self._show_next_of((request.user, request.account))
        for member in self._changed:
            while self._behind_by_user[member] and self._seen_by_user[member] < self._per_user:
                self._show_next_of(member)
        self._changed.clear()
        return len(self.in_view) > before

    @property
    def _users_room(self) -> int:
        return self._per_user * len(self._seen_by_user)

    def _show_next_of(self, member: Member) -> None:
        request = self._behind.pop(self._behind_by_user[member].popleft().id)
        expected, known = self._predict(request), asdict(request)
        known["limit_s"] = max(request.limit_s or expected.upper_run_s or expected.run_s, 1)
        self._show(Pending(**known, watts=expected.watts, run_s=expected.run_s))
        if request.deadline_s is not None:
            self.unplanned.append(request.id)

    def _show(self, job: Pending) -> None:
        self.in_view[job.id] = job
        self._seen_by_user[job.user, job.account] += 1
