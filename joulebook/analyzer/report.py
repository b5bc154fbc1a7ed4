"""Puts jobs, their energy, their carbon and the advice together."""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from joulebook.analyzer.advice import Advisor, jobs_by_user
from joulebook.analyzer.carbon.embodied import embodied_g
from joulebook.analyzer.efficiency import (
    allocated_cpu_s,
    cpu_efficiency,
    cpu_time_is_impossible,
    job_threads_per_core,
    memory_efficiency,
    used_cpu_share,
)
from joulebook.analyzer.facility import Facilities, Facility
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.footprint import crosses, edges_at, energy_spreads, query_span
from joulebook.core.days import Months
from joulebook.core.families import name_key
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.results import Energy, Flags, JobReport, Report
from joulebook.core.settings import Settings
from joulebook.core.units import HOUR_S

_IMPOSSIBLE_CPU_TIME = "The CPU time recorded for job {} is more than its CPUs could give, so its use is unknown."


def build_report(
    listing: Listing,
    energies: Sequence[Energy | None],
    fleet: Fleet,
    settings: Settings,
    *,
    facilities: Facilities,
    query: JobQuery,
    flags: Flags,
    earlier: Sequence[Job] = (),
) -> Report:
    """`energies` belong to all the listing's jobs, in order. The report holds those that match the query.

    The others, and the `earlier` ones, still count for the advice.
    """
    reports, others = [], [*earlier]
    span = query_span(query)
    next_edge = edges_at(span, Months(settings.zone).end_s)
    for job, energy in zip(listing.jobs, energies, strict=True):
        if query.matches(job):
            facility = facilities.of(job.cluster)
            report = job_report(job, energy, fleet, facility)
            if facility.varies and crosses(report, next_edge):
                report = replace(report, stretches=facility.stretches(energy_spreads(job, energy), next_edge))
            reports.append(report)
        else:
            others.append(job)
    sentences = fleet.assumptions.sentences()  # before the advice looks at other jobs' nodes
    groups = {name_key(report.job) for report in reports} if others else set()
    known = [use_report(job, fleet) for job in others if name_key(job) in groups]
    advisor = Advisor(settings, flags, fleet, jobs_by_user(chain(listing.jobs, earlier)))
    reports, explanations = advisor.advise(reports, known)
    return Report(
        jobs=reports,
        skipped=listing.skipped,
        assumptions=list(dict.fromkeys([*listing.notes, *sentences])),
        explanations=explanations,
        carbon_source=facilities.carbon_source() or None,
        currency=settings.cost.currency,
        span=span,
    )


def use_report(job: Job, fleet: Fleet) -> JobReport:
    """All that advice needs of a run that is not shown."""
    threads = job_threads_per_core(job, fleet.job_model(job)) if job.elapsed_s else 1
    return JobReport(job=job, energy=None, threads_per_core=threads, cpu_efficiency=cpu_efficiency(job, threads))


def job_report(job: Job, energy: Energy | None, fleet: Fleet, facility: Facility) -> JobReport:
    allocated_s = allocated_cpu_s(job)
    threads_per_core = 1
    embodied = None if allocated_s is None else 0.0
    if allocated_s:
        if cpu_time_is_impossible(job, allocated_s):
            fleet.assumptions.add_about(_IMPOSSIBLE_CPU_TIME, job.id)
        for period in job.periods or (job,):
            nodes = fleet.node_set(job, period)
            threads_per_core = job_threads_per_core(job, nodes.groups[0][0])
            embodied = (embodied or 0.0) + embodied_g(job, period, nodes, fleet.assumptions)
    facility_j, co2e_g, cost = (None, None, None) if energy is None else facility.of_job(job, energy)
    return JobReport(
        job=job,
        energy=energy,
        threads_per_core=threads_per_core,
        cpu_hours=None if allocated_s is None else allocated_s / HOUR_S,
        cpu_efficiency=used_cpu_share(job, allocated_s, threads_per_core),
        memory_efficiency=memory_efficiency(job),
        facility_energy_j=facility_j,
        co2e_g=co2e_g,
        embodied_co2e_g=embodied,
        cost=cost,
    )
