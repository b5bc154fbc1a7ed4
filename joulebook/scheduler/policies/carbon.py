"""A job whose owner gave a deadline starts in the cleanest window of the forecast that lets it end by then."""

from collections.abc import Iterator, Sequence
from math import ceil, floor, inf

from msgspec.structs import replace

from joulebook.analyzer.footprint import emitted_g
from joulebook.core.settings.scheduler import Choice, Weights
from joulebook.core.settings.tables import NonNegative, Ratio
from joulebook.core.zones import utc_text
from joulebook.scheduler.options import Option, best, option, shapes, within_budget
from joulebook.scheduler.policies.protocol import Pending, Plan, Policy, Resource
from joulebook.scheduler.snapshot import Forecast


class DeferredChoice(Choice, frozen=True, kw_only=True):
    """How a deferred start is picked."""

    weights: Weights = Weights(co2e=1)


class Carbon(Policy, frozen=True, kw_only=True):
    """The policy that defers a job with a deadline to the cleanest window of the forecast."""

    min_saving: Ratio = 0.01  # A job is not deferred to save less than this share of its CO₂e.
    margin_s: NonNegative = 0  # Time that is kept before the deadline, for waiting in the queue.
    choice: DeferredChoice = DeferredChoice()

    def defer(self, plan: Plan) -> None:
        green = [job for job in plan.queue if job.deadline_s is not None]
        if any(map(_is_due, green)):
            plan.queue.sort(key=_is_due, reverse=True)  # They have waited for this window.
        new = [job for job in green if job.not_before_s is None]
        if not new or not (forecast := plan.snapshot.forecast):
            return
        room = _room_beside_deferred(plan)
        most = plan.table.depth if plan.snapshot.live else len(new)
        # A job that cannot be deferred is never settled, so live it must not use up the turns of those that can.
        for job in new:
            if most <= 0:
                plan.wait(job, "queue", "Its start time will be chosen in one of the next rounds.")
            elif self._defer(plan, job, forecast, room):
                most -= 1

    def _defer(self, plan: Plan, job: Pending, forecast: Forecast, room: Sequence[Resource]) -> bool:
        found = shapes(plan, job)
        if job.levels is not None:
            room = [one for one in room if one.level is None or one.level in job.levels]
        at_once = best(plan, [option(plan, shape, plan.now_s) for shape in found], plan.table.choice)
        enough_g = (at_once.co2e_g or 0) * (1 - max(self.min_saving, 1e-6))
        later = [one for shape in found for one in self._later(plan, shape, forecast, room, enough_g)]
        if not later:
            return False
        chosen = best(plan, [at_once, *later] if within_budget(plan, at_once) else later, self.choice)
        if chosen is at_once:
            return False
        shape, start_s = chosen.shape, chosen.start_s
        for resource in room:
            if amount := resource.demand(shape):
                resource.profile.take(amount, start_s, start_s + _planned_s(shape))
        saving_g = (at_once.co2e_g or 0) - (chosen.co2e_g or 0)
        run_s = min(shape.likely_s, _planned_s(shape))
        reason = (
            f"It is deferred to {utc_text(start_s)}, when the grid is forecast at "
            f"{forecast.mean(start_s, start_s + run_s):.0f} g/kWh against "
            f"{forecast.mean(plan.now_s, plan.now_s + run_s):.0f} from now. That saves about {saving_g:,.0f} g CO₂e."
        )
        plan.wait(job, "carbon", reason, until_s=start_s, saving_g=saving_g)
        return True

    def _later(
        self, plan: Plan, shape: Pending, forecast: Forecast, room: Sequence[Resource], enough_g: float
    ) -> Iterator[Option]:
        """The starts that save enough, and at which the deadline, the budget, the cores and the caps all hold."""
        planned_s, run_s = _planned_s(shape), shape.likely_s
        latest_s = (shape.deadline_s or 0) - self.margin_s - planned_s
        if latest_s <= plan.now_s:
            return
        now = option(plan, shape, plan.now_s)
        # A window's mean changes its slope only where its start or its end crosses into another slot.
        turns_s = [
            *forecast.slots_s(plan.now_s, latest_s),
            *(end_s - run_s for end_s in forecast.slots_s(plan.now_s + run_s, latest_s + run_s)),
            latest_s,
        ]

        def at(start_s: float) -> Option:
            return Option(
                shape, start_s, now.energy_j, emitted_g(now.energy_j, forecast.mean(start_s, start_s + run_s))
            )

        if not any((at(start_s).co2e_g or 0) < enough_g for start_s in turns_s):
            return
        for first_s, end_s in plan.openings(shape, room):
            last_s = min(end_s - planned_s, latest_s)
            for start_s in sorted({floor(one_s) for one_s in (ceil(first_s), last_s, *turns_s) if one_s <= last_s}):
                if start_s >= first_s and start_s > plan.now_s and forecast.covers(start_s):
                    one = at(start_s)
                    if (one.co2e_g or 0) < enough_g and within_budget(plan, one):
                        yield one


def _room_beside_deferred(plan: Plan) -> list[Resource]:
    """Without this, every deferred job would pick the same window."""
    snapshot = plan.snapshot
    booked = [
        (job, job.not_before_s, job.not_before_s + _planned_s(job))
        for job in (*snapshot.deferred, *snapshot.queue)
        if job.not_before_s is not None and job.not_before_s > plan.now_s
    ]
    return [
        replace(
            one, profile=one.profile.without((one.demand(job) or 0, start_s, end_s) for job, start_s, end_s in booked)
        )
        for one in plan.resources
    ]


def _planned_s(job: Pending) -> float:
    return max(job.limit_s if job.limit_s < inf else job.likely_s, 1)


def _is_due(job: Pending) -> bool:
    return job.deadline_s is not None and job.not_before_s is not None and job.not_before_s > job.submit_s
