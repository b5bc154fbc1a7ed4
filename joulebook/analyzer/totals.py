"""Adds jobs up: all together, or by name, array, user, account, cluster or month."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import tzinfo
from operator import attrgetter
from typing import Literal, get_args

from msgspec import Struct

from joulebook.analyzer.efficiency import allocated_gpu_s
from joulebook.analyzer.footprint import WHOLE, Footprint, Shares, extent_s, job_shares
from joulebook.core.grouping import grouped
from joulebook.core.jobs import Job
from joulebook.core.results import ALWAYS, BASES_WEAKEST_FIRST, Basis, JobReport, Span, weakest_basis
from joulebook.core.units import HOUR_S
from joulebook.core.zones import Months

By = Literal["name", "array", "user", "account", "cluster", "month"]
GROUPINGS: tuple[By, ...] = get_args(By)

FAILED_STATES = frozenset({"FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"})


class LeftOut(Struct, frozen=True, gc=False):
    """How many jobs a total leaves out, because their figure is unknown. A job that never ran is not among them."""

    cpu_hours: int
    energy_j: int
    wasted_energy_j: int
    co2e_g: int
    cpu_efficiency: int
    memory_efficiency: int


class Totals(Footprint, frozen=True, gc=False, kw_only=True):
    """The footprint of some jobs, and how they used what they held. None where no job that ran has the figure."""

    cpu_hours: float | None
    gpu_hours: float | None
    cpu_efficiency: float | None  # weighted by allocated CPU time
    memory_efficiency: float | None  # weighted by allocated bytes x time
    energy_basis: Basis | None
    failed_jobs: int
    failed_energy_j: float | None
    jobs_left_out: LeftOut


class Group(Struct, frozen=True, gc=False):
    key: str | None  # None gathers the jobs for which it is unknown
    totals: Totals


def total(jobs: Iterable[JobReport], span: Span = ALWAYS) -> Totals:
    """Of their parts within the span."""
    return _total((entry, job_shares(entry, span)) for entry in jobs)


def crosses_period(entry: JobReport, span: Span) -> bool:
    """Whether the span's totals leave out a part of the job."""
    return bool(entry.job.elapsed_s) and job_shares(entry, span) != WHOLE


def group(jobs: Sequence[JobReport], by: By, zone: tzinfo, span: Span = ALWAYS) -> list[Group]:
    """Months in their order, with each job split at their edges; anything else with the most energy first."""
    if by == "month":
        return _months(jobs, Months(zone), span)
    if by == "array":
        # Clusters number their jobs independently, so the id alone may stand for two arrays.
        several_clusters = len({entry.job.cluster for entry in jobs}) > 1
        groups = [Group(_array_name(tasks[0].job, several_clusters), total(tasks, span)) for tasks in fold_arrays(jobs)]
    else:
        groups = [Group(key, total(own, span)) for key, own in grouped(jobs, attrgetter(f"job.{by}")).items()]
    return sorted(groups, key=lambda found: -(found.totals.energy_j or 0))


def fold_arrays(jobs: Iterable[JobReport]) -> list[list[JobReport]]:
    """The tasks of each array together, and every other attempt alone, in the order of their first appearance."""
    folded: list[list[JobReport]] = []
    arrays: dict[tuple[str | None, str | None, str], list[JobReport]] = {}
    for entry in jobs:
        job = entry.job
        if job.array_id is None:
            folded.append([entry])
            continue
        tasks = arrays.setdefault((job.cluster, job.user, job.array_id), [])
        if not tasks:
            folded.append(tasks)
        tasks.append(entry)
    return folded


def time_span_s(jobs: Sequence[JobReport], span: Span = ALWAYS) -> Span | None:
    """From the first start to the last end, as far as they are known, within the span."""
    starts = [entry.job.start_s for entry in jobs if entry.job.start_s is not None]
    times = starts + [entry.job.end_s for entry in jobs if entry.job.end_s is not None]
    if not times:
        return None
    # The span's end is exclusive.
    first_s, last_s = (max(min(time_s, span[1] - 1), span[0]) for time_s in (min(times), max(times)))
    return first_s, last_s


def _array_name(job: Job, with_cluster: bool) -> str:
    name = job.array_id or job.id
    return f"{job.cluster}:{name}" if with_cluster and job.cluster else name


def _total(parts: Iterable[tuple[JobReport, Shares]]) -> Totals:
    # One pass with plain counters: a cluster's year is a million jobs.
    jobs = ran = failed = failed_ran = 0
    with_hours = with_energy = with_waste = with_co2e = with_cpu_use = with_memory_use = 0
    cpu_hours = wasted_j = co2e_g = 0.0
    gpu_hours = failed_j = facility_j = embodied_g = cost = None
    cpu_held = cpu_used = memory_held = memory_used = 0.0
    basis_j: dict[Basis, float] = defaultdict(float)
    for entry, (drawn, of_facility, of_co2e, of_cost, held) in parts:
        job, energy = entry.job, entry.energy
        jobs += 1
        has_failed = job.state in FAILED_STATES and entry.ending not in ("continued", "closed")
        failed += has_failed
        if job.elapsed_s == 0 and not (energy and energy.total_j):
            continue
        ran += 1
        failed_ran += has_failed
        if energy is not None:
            with_energy += 1
            basis_j[energy.basis] += energy.total_j * drawn
            if energy.wasted_j is not None:
                with_waste += 1
                wasted_j += energy.wasted_j * drawn
            if has_failed:
                failed_j = (failed_j or 0.0) + energy.total_j * drawn
        if entry.facility_energy_j is not None:
            facility_j = (facility_j or 0.0) + entry.facility_energy_j * of_facility
        if entry.co2e_g is not None:
            with_co2e += 1
            co2e_g += entry.co2e_g * of_co2e
        if entry.cost is not None:
            cost = (cost or 0.0) + entry.cost * of_cost
        if entry.embodied_co2e_g is not None:
            embodied_g = (embodied_g or 0.0) + entry.embodied_co2e_g * held
        if job.gpus is not None:
            gpu_s = allocated_gpu_s(job) if job.gpus or job.periods else 0
            gpu_hours = (gpu_hours or 0.0) + (gpu_s or 0) / HOUR_S * held
        if entry.cpu_hours is not None:
            with_hours += 1
            hours = entry.cpu_hours * held
            cpu_hours += hours
            if entry.cpu_efficiency is not None:
                with_cpu_use += 1
                cpu_held += hours
                cpu_used += hours * entry.cpu_efficiency
        if entry.memory_efficiency is not None and job.memory_bytes and job.elapsed_s:
            with_memory_use += 1
            byte_seconds = job.memory_bytes * job.elapsed_s * held
            memory_held += byte_seconds
            memory_used += byte_seconds * entry.memory_efficiency

    return Totals(
        jobs=jobs,
        unknown_energy_jobs=ran - with_energy,
        cpu_hours=cpu_hours if with_hours or not ran else None,
        energy_j=sum(basis_j.values(), 0.0) if with_energy or not ran else None,
        facility_energy_j=facility_j if ran else 0.0,
        wasted_energy_j=wasted_j if with_waste or not ran else None,
        co2e_g=co2e_g if with_co2e or not ran else None,
        embodied_co2e_g=embodied_g,
        cost=cost,
        gpu_hours=gpu_hours if ran else 0.0,
        cpu_efficiency=cpu_used / cpu_held if cpu_held else None,
        memory_efficiency=memory_used / memory_held if memory_held else None,
        energy_basis=weakest_basis(basis_j) if basis_j else None,
        basis_j={basis: basis_j.get(basis, 0.0) for basis in BASES_WEAKEST_FIRST},
        failed_jobs=failed,
        failed_energy_j=failed_j if failed_ran else 0.0,
        jobs_left_out=LeftOut(
            *(ran - known for known in (with_hours, with_energy, with_waste, with_co2e, with_cpu_use, with_memory_use))
        ),
    )


def _months(jobs: Sequence[JobReport], months: Months, span: Span) -> list[Group]:
    parts: dict[str | None, list[tuple[JobReport, Shares]]] = defaultdict(list)
    for entry in jobs:
        if (extent := extent_s(entry)) is None:
            parts[None].append((entry, WHOLE))
            continue
        time_s = first_s = max(extent[0], span[0])
        while time_s == first_s or time_s < min(extent[1], span[1]):
            month, start_s, end_s = months.around(time_s)
            shares = job_shares(entry, (max(start_s, span[0]), min(end_s, span[1])))
            if time_s == first_s or any(shares):
                parts[month].append((entry, shares))
            time_s = end_s
    return [Group(month, _total(parts[month])) for month in sorted(parts, key=lambda month: month or "unknown")]
