"""One decision in the making, which the policies work on in turn."""

from collections.abc import Callable, Iterable, Sequence
from math import inf

from joulebook.core.settings.scheduler import Scheduler
from joulebook.core.units import YEAR_S
from joulebook.core.zones import utc_text
from joulebook.scheduler.decisions import Decisions, Priority, Start, Wait
from joulebook.scheduler.profile import SLACK, Change, Profile, Resource, Span, earliest_in, shared
from joulebook.scheduler.snapshot import Pending, Pool, Running, Snapshot

# A job with no end in sight is taken to end this late, so that room can still be kept for what waits behind it.
_HORIZON_S = 10 * YEAR_S


class Plan:
    def __init__(self, snapshot: Snapshot, table: Scheduler, *, explain: bool = True) -> None:
        self.snapshot = snapshot
        self.table = table
        self.explain = explain
        self.now_s = snapshot.now_s
        self.decisions = Decisions()
        self.resources: list[Resource] = []
        self.pools = {pool.name: pool for pool in snapshot.pools}
        self.cores: dict[str | None, Profile] = {}  # by pool, and all together under None
        self.power: Profile | None = None  # of a cap that takes every job's watts in full, if there is one
        self.runs_alone: Callable[[Pending], bool] = lambda job: False
        self.reserved: dict[str, tuple[Pending, float]] = {}  # by job, for what shape room is kept and from when
        self.blocked: list[Pending] = []  # that would start if there were room
        self.needs_reservations = False  # set by a policy that reads them; else they are made only to judge a start
        self.spent: dict[str, tuple[float, float]] = {}  # by account, the joules and grams of this decision's starts
        self._queue = list(snapshot.queue)
        self._settled: set[str] = set()
        self._stale = False
        self._concerning: dict[int, tuple[object, list[Resource]]] = {}
        if snapshot.pools:
            self._add_cores(snapshot.pools)
        for job in [job for job in self._queue if job.not_before_s is not None and job.not_before_s > self.now_s]:
            self.wait(job, "time", f"Its start time is {utc_text(job.not_before_s or 0)}.", until_s=job.not_before_s)

    @property
    def queue(self) -> list[Pending]:
        """The jobs that are still undecided, in order. A loop over it may start them or make them wait."""
        if self._stale:
            self._queue, self._stale = [job for job in self._queue if job.id not in self._settled], False
        return self._queue

    def rank(self, value: Callable[[Pending], float], reason: Callable[[Pending], str]) -> None:
        """Puts the highest value first. Equals keep their order."""
        self.queue.sort(key=value, reverse=True)
        if self.explain:
            self.decisions.priorities = [
                Priority(job=job.id, value=value(job), reason=reason(job)) for job in self.queue
            ]

    def add_resource(
        self,
        cause: str,
        unit: str,
        free: float,
        demand: Callable[[Pending], float | None],
        held: Callable[[Running], float],
        level: str | None = None,
        holders: Iterable[Running] | None = None,
    ) -> Profile:
        """`free` is what is left now, and `held` is what a running job gives back at its end.

        With `level`, it concerns no job whose `levels` leave that out. `holders` spares asking every running job.
        """
        now_s, running = self.now_s, self.snapshot.running if holders is None else holders
        soon_s, horizon_s = now_s + self.table.overdue_s, now_s + _HORIZON_S

        def future() -> list[Change]:
            return [
                (soon_s if (end_s := job.end_s) <= now_s else end_s if end_s < horizon_s else horizon_s, held(job))
                for job in running
            ]

        profile = Profile(now_s, free, future)
        self._concerning.clear()
        self.resources.append(Resource(cause, unit, profile, demand, level))
        return profile

    def short_now(self, job: Pending) -> Resource | None:
        """The first resource of which too little is free at this instant."""
        for resource in self._resources_of(job):
            amount = resource.demand(job)
            if amount is not None and amount - SLACK > resource.profile.free:
                return resource
        return None

    def obstacle(self, job: Pending) -> Resource | None:
        """The first resource of which too little is free at any time of a run that starts now."""
        end_s = self.now_s + job.limit_s
        for resource in self._resources_of(job):
            amount = resource.demand(job)
            if amount is not None and not resource.profile.fits_now(amount, end_s):
                return resource
        return None

    def openings(self, job: Pending, resources: Iterable[Resource] | None = None) -> list[Span]:
        """The spans in which all that the job needs is expected to be free."""
        spans = [(self.now_s, inf)]
        for resource in self._resources_of(job) if resources is None else resources:
            if spans and (amount := resource.demand(job)) is not None:
                spans = shared(spans, resource.profile.openings(amount))
        return spans

    def earliest_s(self, job: Pending, by_s: float = inf) -> float:
        """Infinity if the job cannot start by that time."""
        if by_s < inf:
            for resource in self._resources_of(job):
                amount = resource.demand(job)
                if amount is not None and not resource.profile.may_start_by(amount, by_s, job.limit_s):
                    return inf
        start_s = earliest_in(self.openings(job), job.limit_s)
        return start_s if start_s <= by_s else inf

    def reserve(self, job: Pending, start_s: float) -> None:
        """Keeps room for the job, which no later job of this decision may take."""
        self.reserved[job.id] = job, start_s
        self._take(job, start_s)

    def start(self, job: Pending, reason: str) -> None:
        self._take(job, self.now_s)
        self._settle(job)
        alone = self.runs_alone(job)
        self.decisions.starts.append(
            Start(
                job=job.id,
                reason="It is predicted to exceed the cap by itself, so it runs alone." if alone else reason,
                cpus=job.cpus,
                nodes=job.nodes,
                watts=job.watts,
                limit_s=job.limit_s,
                partition=job.partitions[0] if len(job.partitions) == 1 else None,
                alone=alone,
            )
        )

    def wait(
        self,
        job: Pending,
        cause: str,
        reason: str,
        *,
        until_s: float | None = None,
        level: str | None = None,
        saving_g: float | None = None,
    ) -> None:
        self._settle(job)
        if self.explain or until_s is not None:
            expected_s = self.reserved[job.id][1] if job.id in self.reserved else inf
            self.decisions.waits.append(
                Wait(
                    job=job.id,
                    cause=cause,
                    reason=reason,
                    until_s=until_s,
                    expected_s=expected_s if expected_s < self.now_s + _HORIZON_S else None,
                    level=level,
                    saving_g=saving_g,
                )
            )

    def wait_for(self, job: Pending, resource: Resource) -> None:
        amount, free = resource.demand(job) or 0, resource.profile.free
        if resource.cause == "alone":
            reason = "A job that exceeds the cap by itself runs alone, or is about to."
        elif amount - SLACK > free:
            reason = f"It needs {amount:,.0f} {resource.unit}, with {max(free, 0):,.0f} free."
        else:
            reason = (
                f"It needs {amount:,.0f} {resource.unit}. Before its time is up, that is kept for a job ahead of it "
                "or is no longer there."
            )
        self.wait(job, resource.cause, reason, level=resource.level)

    def again_at(self, time_s: float) -> None:
        """Asks for another decision by then."""
        self.decisions.again_s = min(time_s, inf if self.decisions.again_s is None else self.decisions.again_s)

    def pool_of(self, job: Pending | Running) -> Pool | None:
        """None for a job that may be on any cores."""
        return self.pools.get(job.partitions[0]) if len(job.partitions) == 1 else None

    def finish(self) -> Decisions:
        if self.explain:
            for job in self.queue:
                self.wait(job, "queue", "It waits behind jobs that cannot start yet.")
        return self.decisions

    def _resources_of(self, job: Pending) -> list[Resource]:
        """A site may have hundreds of racks, and jobs of one kind share one mapping of the few that concern them."""
        if (levels := job.levels) is None:
            return self.resources
        if id(levels) not in self._concerning:
            # The mapping is kept, so that no other gets its id.
            own = [one for one in self.resources if one.level is None or one.level in levels]
            self._concerning[id(levels)] = levels, own
        return self._concerning[id(levels)][1]

    def _add_cores(self, pools: Sequence[Pool]) -> None:
        free = sum(pool.free_cpus for pool in pools)
        self.cores[None] = self.add_resource("cores", "CPUs", free, _cpus, _cpus)
        if len(pools) > 1:
            for pool in pools:
                self._add_pool(pool)

    def _add_pool(self, pool: Pool) -> None:
        own = (pool.name,)
        self.cores[pool.name] = self.add_resource(
            "cores",
            f"CPUs in {pool.name}",
            pool.free_cpus,
            lambda job: job.cpus if job.partitions == own else None,
            lambda job: job.cpus if job.partitions == own else 0,
        )

    def _take(self, job: Pending, start_s: float) -> None:
        for resource in self._resources_of(job):
            if amount := resource.demand(job):
                resource.profile.take(amount, start_s, start_s + min(max(job.limit_s, 1), _HORIZON_S))

    def _settle(self, job: Pending) -> None:
        self._settled.add(job.id)
        self._stale = True


def _cpus(job: Pending | Running) -> float:
    return job.cpus
