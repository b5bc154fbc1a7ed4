"""What green starts saved: each run's CO₂e, against the same run begun when it was deferred."""

from sqlalchemy import ColumnElement, Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.analyzer.footprint import emitted_g
from joulebook.books.site import Site
from joulebook.core import quantities as show
from joulebook.core.feedback import LONGEST_GREEN_S, Deferral, Saving, Savings
from joulebook.core.jobs import Job
from joulebook.core.results import JobReport
from joulebook.core.units import known_sum
from joulebook.core.zones import utc_moment
from joulebook.store.admission import deferred_jobs, ended_within, same_job
from joulebook.store.jobs import jobs_by_row
from joulebook.store.schema.jobs import OPEN_END_S
from joulebook.store.sql import in_groups
from joulebook.store.summaries import reports_by_row


def savings(
    connection: Connection,
    site: Site,
    *conditions: ColumnElement[bool],
    since_s: float | None = None,
    until_s: float | None = None,
) -> Savings:
    """Of the jobs deferred in that time. It is worked out anew, so it follows the intensities as they arrive."""
    found: list[Saving] = []
    for group in in_groups(deferred_jobs(connection, since_s or 0, until_s or OPEN_END_S, *conditions)):
        row_ids = [row_id for row_id, _ in group]
        grids = {name: site.of(name).intensity(connection, Assumptions()) for name in {one.cluster for _, one in group}}
        reports = {one.id: JobReport(job=one.job, energy=None) for one in jobs_by_row(connection, row_ids)}
        for one in reports_by_row(connection, row_ids):
            if one.report.job.finished:
                reports[one.row_id] = one.report
        found += [
            _saving(deferral, reports[row_id], grids[deferral.cluster])
            for row_id, deferral in group
            if row_id in reports
        ]
    return Savings(found, known_sum(one.saving_g for one in found))


def saving_remark(connection: Connection, site: Site, job: Job) -> str | None:
    """None for a job that was not deferred."""
    return next(map(_of_saving, savings(connection, site, *same_job(job)).deferrals), None)


def period_remark(connection: Connection, site: Site, user: str, since_s: float, until_s: float) -> str | None:
    """For a user's mail, on their deferred jobs that ended in that time."""
    found = savings(connection, site, *ended_within(user, since_s, until_s), since_s=since_s - 2 * LONGEST_GREEN_S)
    if not (ran := [one for one in found.deferrals if one.start is not None]):
        return None
    waited = f"{show.count(len(ran), 'job')} waited for a cleaner grid."
    if found.saving_g is None:
        return f"{waited} What that saved is not known, for want of the grid's figures for those hours."
    unknown = sum(one.saving_g is None for one in ran)
    return f"{waited} {_saved(found.saving_g)}" + (f" That leaves out {unknown:,} with no figures." if unknown else "")


def _saving(deferral: Deferral, report: JobReport, intensity: Intensity) -> Saving:
    job = report.job
    return Saving(
        job=job.id,
        cluster=deferral.cluster,
        user=job.user,
        account=job.account,
        state=job.state,
        deferred=utc_moment(deferral.decided_s),
        planned_start=utc_moment(deferral.start_s),
        start=None if job.start_s is None else utc_moment(job.start_s),
        deadline=utc_moment(deferral.deadline_s),
        forecast_saving_g=deferral.forecast_saving_g,
        co2e_g=report.co2e_g,
        saving_g=_saving_g(deferral, report, intensity),
    )


def _saving_g(deferral: Deferral, report: JobReport, intensity: Intensity) -> float | None:
    job, facility_j = report.job, report.facility_energy_j
    if job.start_s is None or job.end_s is None or facility_j is None or not intensity.varies:
        return None
    at_once, has_gap = intensity.over(deferral.decided_s, deferral.decided_s + job.end_s - job.start_s)
    as_it_ran, has_own_gap = intensity.over(job.start_s, job.end_s)
    return None if has_gap or has_own_gap else emitted_g(facility_j, at_once - as_it_ran)


def _saved(saving_g: float) -> str:
    verb = "saved" if saving_g >= 0 else "cost"
    return f"That {verb} {show.mass(abs(saving_g))} of CO₂e, modelled against starting at once."


def _of_saving(saving: Saving) -> str:
    if saving.start is None:
        return "It was given a green start, and did not run."
    later = show.duration((saving.start - saving.deferred).total_seconds())
    delay = f"It was given a green start, and began {later} later."
    if saving.saving_g is None:
        return f"{delay} What that saved is known once it has ended and the grid's figures for those hours are in."
    return f"{delay} {_saved(saving.saving_g)} It emitted {show.mass(saving.co2e_g)}."
