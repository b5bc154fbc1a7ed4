"""The figures of one simulation."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, fsum
from statistics import fmean

from msgspec import Struct

from joulebook.analyzer.footprint import emitted_g
from joulebook.scheduler.simulation.records import Metrics, Placed, PowerStep, Scenario

# A shorter job counts as this long in a slowdown, or a few of a second each would make the whole mean.
SLOWDOWN_BOUND_S = 10
# Rounding in sums of watts is not power over the cap.
_OVER_WATTS = 1e-3


class Tally(Struct):
    """What the schedule and the power do not show."""

    jobs_over_cap_alone: int = 0
    alone_from_s: set[float] = set()  # the power steps in which such a job was the only one
    jobs_limited: int = 0
    forecast_saving_g: float = 0.0
    node_suspends: int = 0


def is_over(watts: float, cap_watts: float | None) -> bool:
    return cap_watts is not None and watts > cap_watts + _OVER_WATTS


def measure(
    policy: str, scenario: Scenario, schedule: Sequence[Placed], power: Sequence[PowerStep], tally: Tally
) -> Metrics:
    steps = [(step, after.at_s - step.at_s) for step, after in pairwise(power)]
    over = [(step.at_s in tally.alone_from_s, span_s) for step, span_s in steps if is_over(step.watts, step.cap_watts)]
    waits_s = sorted(job.start_s - job.submit_s for job in schedule)
    slowdowns = sorted(
        max((job.end_s - job.submit_s) / max(job.end_s - job.start_s - job.slowed_s, SLOWDOWN_BOUND_S), 1)
        for job in schedule
    )
    span_s = power[-1].at_s - power[0].at_s
    cpu_s = span_s * sum(len(group.names) * group.cpus for group in scenario.cluster)
    over_time = scenario.intensity.over
    deferred = [job for job in schedule if job.deferred_until_s is not None]
    return Metrics(
        policy=policy,
        jobs=len(schedule),
        energy_j=fsum(step.watts * held_s for step, held_s in steps),
        co2e_g=fsum(
            emitted_g(step.watts * held_s * scenario.pue, over_time(step.at_s, step.at_s + held_s)[0])
            for step, held_s in steps
        ),
        peak_watts=max(step.watts for step in power),
        seconds_over_cap=fsum(held_s for alone, held_s in over if not alone),
        mean_wait_s=fmean(waits_s),
        mean_bounded_slowdown=fmean(slowdowns),
        utilization=fsum(step.busy_cpus * held_s for step, held_s in steps) / cpu_s if cpu_s else 0.0,
        span_s=span_s,
        median_wait_s=_quantile(waits_s, 0.5),
        p95_wait_s=_quantile(waits_s, 0.95),
        p99_wait_s=_quantile(waits_s, 0.99),
        max_wait_s=waits_s[-1],
        p95_bounded_slowdown=_quantile(slowdowns, 0.95),
        p99_bounded_slowdown=_quantile(slowdowns, 0.99),
        max_bounded_slowdown=slowdowns[-1],
        jobs_over_cap_alone=tally.jobs_over_cap_alone,
        seconds_over_cap_alone=fsum(held_s for alone, held_s in over if alone),
        jobs_limited=tally.jobs_limited,
        slowed_s=fsum(job.slowed_s for job in schedule),
        jobs_deferred=len(deferred),
        forecast_saving_g=tally.forecast_saving_g,
        deadlines_missed=sum(job.deadline_s is not None and job.end_s > job.deadline_s for job in deferred),
        node_suspends=tally.node_suspends,
        node_off_s=fsum(step.nodes_off * held_s for step, held_s in steps),
    )


def _quantile(ordered: Sequence[float], part: float) -> float:
    """By nearest rank, so it is a value that some job had."""
    return ordered[ceil(round(part * len(ordered), 6)) - 1]
