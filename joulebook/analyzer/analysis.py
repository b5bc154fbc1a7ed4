"""The one way from records to a report, for listings, recordings and `run` alike."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.recorded import Recorded
from joulebook.analyzer.attribution.tally import (
    NodeTally,
    Tally,
    job_from_samples,
    job_with_samples,
    tallied_energy,
    tally_entries,
)
from joulebook.analyzer.breakdown import inner_report, with_breakdowns
from joulebook.analyzer.estimate import estimate_energy
from joulebook.analyzer.facility import Facilities
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.gpu_readings import readable_gpus, with_gpu_reading
from joulebook.analyzer.nesting import Nesting
from joulebook.analyzer.report import build_report
from joulebook.core.blocks import Block
from joulebook.core.books import SlotBook
from joulebook.core.jobs import Job, JobKey, JobQuery, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Energy, Flags, Report, Suggestion
from joulebook.core.settings import Settings
from joulebook.core.steps import with_step_summary

_ALL_JOBS = JobQuery()


def no_flags(job: Job, suggestion: Suggestion) -> None:
    return None


def analyse(
    listing: Listing,
    settings: Settings,
    *,
    blocks: Iterable[Block] = (),
    nodes: Iterable[NodeInfo] = (),
    query: JobQuery = _ALL_JOBS,
    flags: Flags = no_flags,
    earlier: Sequence[Job] = (),
) -> Report:
    """`earlier` are more runs of the listing's families, for the advice alone."""
    assumptions = Assumptions()
    facilities = Facilities(settings, assumptions)
    recorded = Recorded(blocks)
    fleet = Fleet(settings, recorded.nodes(nodes), assumptions)
    tallies = tally_books(recorded.books(listing.jobs, fleet), assumptions) if recorded else {}
    nesting = Nesting(listing.jobs)
    charged = [job for job in listing.jobs if not nesting.is_inner(job)] if nesting else listing.jobs
    readable = readable_gpus(chain(charged, earlier))
    earlier = [with_gpu_reading(job, readable) for job in earlier]
    jobs, energies = settle(charged, tallies, fleet, readable=readable)
    report_on = partial(
        build_report,
        replace(listing, jobs=jobs),
        energies,
        fleet,
        settings,
        facilities=facilities,
        flags=flags,
        earlier=earlier,
    )
    report = report_on(query=query)
    if not nesting and not tallies:
        return report
    reports = [with_breakdowns(entry, nesting) for entry in report.jobs]
    # An inner job is listed only where its id is asked for, and then not beside a job that it is a part of.
    asked = [job for job in listing.jobs if query.ids and nesting.is_inner(job) and query.matches(job)]
    if asked := [job for job in asked if not any(map(query.matches, nesting.around(job)))]:
        outer = report_on(query=JobQuery(ids=tuple({nesting.outermost(job).id for job in asked})))
        by_key = {entry.job.key: with_breakdowns(entry, nesting) for entry in outer.jobs}
        reports += (inner_report(job, by_key[nesting.outermost(job).key], nesting) for job in asked)
        report = replace(report, assumptions=outer.assumptions)
    return replace(report, jobs=reports)


def tally_books(books: Iterable[SlotBook], assumptions: Assumptions) -> dict[JobKey, Tally]:
    parts: dict[JobKey, list[tuple[str, NodeTally]]] = {}
    covered_ms = interpolated_ms = unmetered_ms = 0
    for book in books:
        covered_ms += book.covered_ms
        interpolated_ms += book.interpolated_ms
        unmetered_ms += book.unmetered_ms
        for entry in book.entries:
            if isinstance(entry.holder, JobKey):
                parts.setdefault(entry.holder, []).append((book.node, tally_entries([entry])))
    if interpolated_ms:
        assumptions.add(f"Power is interpolated over short gaps, {interpolated_ms / covered_ms:.1%} of the time.")
    if unmetered_ms:
        share = "any" if unmetered_ms == covered_ms else f"{unmetered_ms / covered_ms:.1%}"
        assumptions.add(
            f"No meter was read for {share} of the time from the first sample to the last, so that energy is modelled "
            "from the load. `joulebook doctor` says which sensors a node has."
        )
    return {key: Tally(own) for key, own in parts.items()}


def settle(
    jobs: list[Job],
    tallies: Mapping[JobKey, Tally],
    fleet: Fleet,
    several_users: bool = False,
    readable: Container[str] = (),
) -> tuple[list[Job], list[Energy | None]]:
    """Every job with its energy: from its charges where it has any, else from accounting.

    `readable` has the kinds of GPU whose use the manager is known to read.
    """
    jobs = [with_gpu_reading(with_step_summary(job), readable) for job in jobs]
    if not tallies:
        return jobs, estimate_energy(jobs, fleet, several_users)
    several_users = several_users or len({job.user for job in jobs} - {None}) > 1
    keys = [job.key for job in jobs]
    jobs = [job_with_samples(job, tallies[key]) if key in tallies else job for key, job in zip(keys, jobs)]
    # A job that was watched throughout needs no estimate, and so rests on none of its defaults.
    estimates = iter(estimate_energy([job for job in jobs if job.sampled_share != 1], fleet, several_users))
    energies = [None if job.sampled_share == 1 else next(estimates) for job in jobs]
    for index, key in enumerate(keys):
        if key in tallies:
            energies[index] = tallied_energy(jobs[index], tallies[key], energies[index])
    listed = set(keys)
    for key, tally in tallies.items():
        if key not in listed:
            jobs.append(job_from_samples(key, tally))
            energies.append(tallied_energy(jobs[-1], tally, None))
    return jobs, energies
