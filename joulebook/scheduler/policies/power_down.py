"""Nodes that have been idle for a while go off, and come up again for the jobs that would then start."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from joulebook.core.settings.tables import NonNegative, PositiveInt
from joulebook.scheduler.decisions import Switch
from joulebook.scheduler.options import shape_to_start
from joulebook.scheduler.policies.protocol import Plan, Policy
from joulebook.scheduler.snapshot import Nodes

RATE_WINDOW_S = 60


class PowerDown(Policy, frozen=True, kw_only=True):
    """The policy that switches idle nodes off in a replay. No live node is ever switched."""

    idle_s: NonNegative = 600  # How long a node is idle before it is switched off.
    boot_s: Annotated[float, Meta(ge=1, le=86400)] = 300  # How long it takes to come up again.
    suspend_rate: PositiveInt = 60  # The most nodes that are switched off in a minute.
    resume_rate: PositiveInt = 300  # The most nodes that are switched on in a minute.
    warm_nodes: Annotated[int, Meta(ge=0, le=10**9)] = 0  # How many idle nodes are kept up.

    def constrain(self, plan: Plan) -> None:
        if (nodes := plan.snapshot.nodes) is None or not plan.queue:
            return
        plan.needs_reservations = bool(nodes.idle or nodes.off)
        coming = {(pool.name, plan.now_s + self.boot_s): pool.off_cpus for pool in plan.snapshot.pools}
        for node in nodes.booting:
            coming[node.pool, node.since_s] = coming.get((node.pool, node.since_s), 0) + node.cpus
        for (pool, up_s), cpus in coming.items():
            for name in (None, pool):
                if cpus and name in plan.cores and up_s > plan.now_s:
                    plan.cores[name].change(cpus, up_s)

    def adjust(self, plan: Plan) -> None:
        nodes = plan.snapshot.nodes
        if nodes is None or not (nodes.idle or nodes.off):
            return
        if not nodes.off and (due_s := next(iter(nodes.idle)).since_s + self.idle_s) > plan.now_s:
            plan.again_at(due_s)
            return
        if plan.decisions.starts:
            plan.again_at(plan.now_s)  # Only then is it known which nodes are still idle.
            return
        spare = self._spare_cpus(plan, nodes)
        self._resume(plan, nodes, spare)
        if not plan.decisions.switches:
            self._suspend(plan, nodes, spare)

    def _spare_cpus(self, plan: Plan, nodes: Nodes) -> dict[str | None, float]:
        """What is free or booting, less what the jobs need that could start within a boot's time."""
        spare = {name: profile.free for name, profile in plan.cores.items()}
        for node in nodes.booting:
            _add(spare, node.pool, node.cpus)
        off_cpus = sum(pool.off_cpus for pool in plan.snapshot.pools)
        booted_s = plan.now_s + self.boot_s
        for job in plan.blocked:
            if job.cpus > spare[None] + off_cpus and not job.node_range:
                continue
            if job.id not in plan.reserved:
                shape = shape_to_start(plan, job)
                if shape is None or (start_s := plan.earliest_s(shape, booted_s)) > booted_s:
                    continue
                plan.reserve(shape, start_s)
            shape, start_s = plan.reserved[job.id]
            if start_s <= booted_s:
                pool = plan.pool_of(shape)
                _add(spare, pool.name if pool else None, -shape.cpus)
        return spare

    def _resume(self, plan: Plan, nodes: Nodes, spare: dict[str | None, float]) -> None:
        warm = len(nodes.idle) + len(nodes.booting)
        left = self.resume_rate - len(nodes.resumed_s)
        for node in nodes.off:
            if min(spare.values()) >= 0 and warm >= self.warm_nodes:
                return
            # Cores that a pool lacks come first, for they count towards the total as well.
            lacking = sum(min(cpus, 0) for name, cpus in spare.items() if name is not None)
            needed = spare.get(node.pool, 0) < 0 or spare[None] < lacking
            if not needed and warm >= self.warm_nodes:
                continue
            if left <= 0:
                plan.again_at(_next_turn_s(plan, nodes.resumed_s))
                return
            reason = "Waiting jobs need its cores." if needed else "It fills up the warm reserve."
            plan.decisions.switches.append(Switch(node=node.name, ready_s=plan.now_s + self.boot_s, reason=reason))
            _add(spare, node.pool, node.cpus)
            warm, left = warm + 1, left - 1

    def _suspend(self, plan: Plan, nodes: Nodes, spare: dict[str | None, float]) -> None:
        surplus = len(nodes.idle) - self.warm_nodes
        left = self.suspend_rate - len(nodes.suspended_s)
        for node in nodes.idle:
            if surplus <= 0 or spare[None] <= 0:
                return
            if node.since_s + self.idle_s > plan.now_s:
                plan.again_at(node.since_s + self.idle_s)
                return
            if node.cpus > min(spare[None], spare.get(node.pool, node.cpus)):
                continue
            if left <= 0:
                plan.again_at(_next_turn_s(plan, nodes.suspended_s))
                return
            reason = f"It has been idle for {plan.now_s - node.since_s:.0f} s."
            plan.decisions.switches.append(Switch(node=node.name, ready_s=None, reason=reason))
            _add(spare, node.pool, -node.cpus)
            surplus, left = surplus - 1, left - 1


def _add(spare: dict[str | None, float], pool: str | None, cpus: float) -> None:
    for name in {None, pool} & spare.keys():
        spare[name] += cpus


def _next_turn_s(plan: Plan, switched_s: Sequence[float]) -> float:
    return (switched_s[0] if switched_s else plan.now_s) + RATE_WINDOW_S
