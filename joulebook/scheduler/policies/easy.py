"""EASY backfill: room is kept for the first job that cannot start, and others pass it only if they leave that room."""

from math import inf
from typing import Annotated

from msgspec import Meta

from joulebook.scheduler.options import shape_to_start, start_shape, wait_for_budget
from joulebook.scheduler.policies.protocol import Plan, Policy
from joulebook.scheduler.profile import SLACK


class Easy(Policy, frozen=True, kw_only=True):
    """The policy that lets jobs pass a waiting one only if they leave room for it."""

    reservations: Annotated[int, Meta(ge=1, le=1000)] = 1  # For how many waiting jobs of each partition room is kept.

    def start(self, plan: Plan) -> None:
        room = _Reservations(plan, self.reservations)
        blocked, explain = plan.blocked, plan.explain
        # Live, a job that is not looked at stays held, though the manager may have room for it.
        depth = inf if plan.snapshot.live else plan.table.depth
        free_cpus, free_watts = _free_now(plan)
        for job in plan.queue:
            if len(blocked) >= depth:
                break
            # Most of a long queue is ruled out by what is free now, with no look at the future.
            if not (explain or job.node_range) and (
                job.cpus > free_cpus
                or (not job.partitions and ((job.watts > free_watts and job.levels is None) or plan.short_now(job)))
            ):
                blocked.append(job)
                continue
            room.keep()
            if (shape := shape_to_start(plan, job)) is None:
                blocked.append(job)
                wait_for_budget(plan, job)
            elif (obstacle := plan.obstacle(shape)) is None:
                reason = "It fits without delaying the first job that waits." if blocked else "It is next, and fits."
                start_shape(plan, shape, reason)
                free_cpus, free_watts = _free_now(plan)
            else:
                blocked.append(job)
                if explain:
                    room.keep()
                    plan.wait_for(shape, obstacle)
        if plan.needs_reservations:
            room.keep()


def _free_now(plan: Plan) -> tuple[float, float]:
    return plan.cores[None].free if plan.cores else inf, plan.power.free + SLACK if plan.power else inf


class _Reservations:
    def __init__(self, plan: Plan, most: int) -> None:
        self._plan = plan
        self._most = most
        self._seen = 0
        self._tries = 0
        self._made: dict[tuple[str, ...], int] = {}

    def keep(self) -> None:
        """Catches up with the jobs blocked so far. One that can never start takes no reservation from those behind."""
        plan, made = self._plan, self._made
        for job in plan.blocked[self._seen :]:
            if made.get(job.partitions, 0) < self._most and self._tries < plan.table.depth:
                self._tries += 1
                shape = shape_to_start(plan, job)
                if shape is not None and (start_s := plan.earliest_s(shape)) < inf:
                    plan.reserve(shape, start_s)
                    made[job.partitions] = made.get(job.partitions, 0) + 1
        self._seen = len(plan.blocked)
