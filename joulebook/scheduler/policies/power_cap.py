"""A job starts when its predicted power fits under every cap. Where a cap is exceeded even so, devices are limited.

Watts are a resource like cores, so the room that backfill keeps for a large job keeps its watts too.
"""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Annotated, Literal

from msgspec import Meta

from joulebook.core.power import Consumer
from joulebook.scheduler.decisions import Limit
from joulebook.scheduler.device_limits import Cap, share
from joulebook.scheduler.options import shapes
from joulebook.scheduler.policies.protocol import Pending, Plan, Policy, Running, Snapshot
from joulebook.scheduler.profile import SLACK, Profile, earliest_in
from joulebook.scheduler.snapshot import Level

# Stands for no cap in sums, where infinity would not do.
_NO_CAP_WATTS = 1e10
# Every job takes one seat, and one that runs alone takes them all.
_SEATS = 1e9

# Jobs of one kind share their mapping of levels, which the snapshot keeps alive.
_Kind = tuple[int, tuple[str, ...]]


class PowerCap(Policy, frozen=True, kw_only=True):
    """The policy that starts a job only if its predicted power fits under every cap."""

    margin: Annotated[float, Meta(ge=0, lt=1)] = 0  # The share of each cap that is left free.
    # Whether a job that exceeds a cap by itself waits for a higher one or runs alone. Left out, it waits live and runs
    # alone in a replay.
    oversize: Literal["wait", "alone"] | None = None
    limit_devices: bool = True  # Whether a replay slows running jobs down when a cap is exceeded even so.

    def constrain(self, plan: Plan) -> None:
        levels = [level for level in plan.snapshot.levels if level.cap_watts is not None or level.changes]
        if not levels or not plan.queue:
            return
        rooms = _Rooms(plan.now_s, levels, self.margin)
        exceeded = rooms.exceeded_by
        alone = None
        if (self.oversize or ("wait" if plan.snapshot.live else "alone")) == "wait":
            _hold_oversize(plan, rooms)
        elif _may_exceed(plan, rooms):
            plan.runs_alone = alone = lambda job: exceeded(job) is not None
            seats = _SEATS - len(plan.snapshot.running)
            plan.add_resource("alone", "", seats, lambda job: _SEATS if exceeded(job) else 1, lambda job: 1)
        running = _running_by_level(plan.snapshot, levels)
        for level in levels:
            _add_level(plan, rooms, level, running[level.name], alone)

    def adjust(self, plan: Plan) -> None:
        levels = plan.snapshot.levels
        if not self.limit_devices or not any(_is_over(level) or level.withheld_watts for level in levels):
            return
        jobs = [job for job in plan.snapshot.running if job.floor_watts is not None]
        caps = []
        for level in levels:
            if level.cap_watts is not None:
                below = {job.id: job.watts for job in jobs if level.part_of(job)}
                other_watts = level.watts + level.withheld_watts - sum(below.values())
                caps.append(Cap(name=level.name, cap_watts=level.cap_watts, members=[*below], other_watts=other_watts))
        consumers = (
            Consumer(name=job.id, watts=job.watts, min_watts=job.floor_watts or 0, max_watts=job.watts) for job in jobs
        )
        limits = share(consumers, caps).limits
        for job in jobs:
            limit = limits.get(job.id)
            if limit is not None and limit.watts < job.watts:
                if limit.watts != job.limit_watts:
                    reason = f"Without limits, {limit.cap} would be over its cap."
                    plan.decisions.limits.append(Limit(job=job.id, watts=limit.watts, reason=reason))
            elif job.limit_watts is not None:
                plan.decisions.limits.append(Limit(job=job.id, watts=None, reason="Its full power fits again."))


class _Rooms:
    def __init__(self, now_s: float, levels: Sequence[Level], margin: float) -> None:
        self._now_s = now_s
        self._margin = margin
        self._rooms = [(self.least_watts(level) + SLACK, level) for level in levels]
        self.tightest_watts = min([watts for watts, _ in self._rooms])
        self._limits: dict[_Kind, list[tuple[float, Level]]] = {}
        self._empty: dict[str, Profile] = {}
        self._found: dict[tuple[_Kind, float, float], Level | None] = {}

    def usable_watts(self, cap_watts: float | None) -> float:
        return _NO_CAP_WATTS if cap_watts is None else cap_watts * (1 - self._margin)

    def least_watts(self, level: Level) -> float:
        caps = (level.cap_watts, *(change.cap_watts for change in level.changes))
        return min(map(self.usable_watts, caps)) - level.idle_watts

    def follow_calendar(self, profile: Profile, level: Level) -> None:
        before = self.usable_watts(level.cap_watts)
        for change in level.changes:
            after = self.usable_watts(change.cap_watts)
            profile.change(after - before, change.at_s)
            before = after

    def exceeded_by(self, job: Pending) -> Level | None:
        """A level under which the job would at no time fit for its whole run."""
        if job.watts <= self.tightest_watts:
            return None
        kind = id(job.levels), job.partitions
        if kind not in self._limits:
            limits = [(watts / part, level) for watts, level in self._rooms if (part := level.part_of(job))]
            self._limits[kind] = sorted(limits, key=lambda limit: limit[0])
        limits = self._limits[kind]
        if not limits or job.watts <= limits[0][0]:
            return None
        key = kind, job.watts, job.limit_s
        if key not in self._found:
            exceeded = (level for watts, level in limits if job.watts > watts and self._never_fits(job, level))
            self._found[key] = next(exceeded, None)
        return self._found[key]

    def _never_fits(self, job: Pending, level: Level) -> bool:
        if not level.changes:
            return True
        if level.name not in self._empty:
            self._empty[level.name] = Profile(self._now_s, self.usable_watts(level.cap_watts) - level.idle_watts)
            self.follow_calendar(self._empty[level.name], level)
        return earliest_in(self._empty[level.name].openings(job.watts * level.part_of(job)), job.limit_s) == inf


def _add_level(
    plan: Plan, rooms: _Rooms, level: Level, running: Collection[Running], alone: Callable[[Pending], bool] | None
) -> None:
    def demand(job: Pending) -> float | None:
        part = level.part_of(job)
        return job.watts * part if part and not (alone and alone(job)) else None

    def held(job: Running) -> float:
        return job.watts * level.part_of(job) * scale

    taken_watts = level.watts + level.promised_watts + level.withheld_watts
    # Live, the running jobs' watts are predictions. Unless they are made to add up to what the level shows, room for a
    # large job is never found, or is lent out though it is not there, and small jobs pass it for ever.
    predicted_watts = sum(job.watts * level.part_of(job) for job in running) if plan.snapshot.live else 0
    scale = max(taken_watts - level.idle_watts, 0) / predicted_watts if predicted_watts else 1
    free = rooms.usable_watts(level.cap_watts) - taken_watts
    profile = plan.add_resource("power", f"W under the cap of {level.name}", free, demand, held, level.name, running)
    rooms.follow_calendar(profile, level)
    if not (alone or level.partitions):
        plan.power = profile


def _may_exceed(plan: Plan, rooms: _Rooms) -> bool:
    watts = rooms.tightest_watts / max([1.0, *(pool.power_factor for pool in plan.snapshot.pools)])
    return bool([job for job in plan.queue if job.watts > watts or job.node_range])


def _hold_oversize(plan: Plan, rooms: _Rooms) -> None:
    for job in plan.queue:
        if (level := rooms.exceeded_by(job)) and all(map(rooms.exceeded_by, shapes(plan, job))):
            reason = (
                f"It needs {job.watts * level.part_of(job):,.0f} W, and the cap of {level.name} leaves "
                f"{max(rooms.least_watts(level), 0):,.0f} W with no job running. It waits for a higher cap."
            )
            plan.wait(job, "oversize", reason, level=level.name)


def _running_by_level(snapshot: Snapshot, levels: Sequence[Level]) -> dict[str, Collection[Running]]:
    if len(levels) == 1:
        return {levels[0].name: snapshot.running}
    by_level: dict[str, list[Running]] = {level.name: [] for level in levels}
    for job in snapshot.running:
        for name in by_level if job.levels is None else job.levels:
            if name in by_level:
                by_level[name].append(job)
    return dict(by_level)


def _is_over(level: Level) -> bool:
    return level.cap_watts is not None and level.watts - SLACK > level.cap_watts
